//! Running a call in the cache that has its tables.
//!
//! # Safety
//! The functions here need the parts' arrays, and any stream, to be as the header asks for `recore_call_run`. The
//! parts are of one kind and one store, and there is at least one.

use recore_cache::{Buffers, Part};
use recore_common::trace::{Layer, Span};
use recore_common::{Result, require};
use recore_copy::gpu::{Device, MemoryKind, Mirror};
use recore_engine::Backend;

use super::args::{self, Gpu, Kind, TableArgs};
use super::pointers::RawSlice;
use crate::store::try_map;

/// Whether the device's kernels can use it.
fn is_on(device: &Device, what: &str, array: RawSlice<f32>) -> Result<bool> {
    Ok(array.len == 0
        || matches!(device.locate(what, array.range())?, MemoryKind::Device { is_local: true, .. }))
}

/// Gives the parts with all that the host needs of them in its own memory. They last as long as the mirror.
unsafe fn on_host(parts: &[TableArgs], gpu: Option<Gpu>) -> Result<(Vec<TableArgs>, Option<Mirror>)> {
    let (Some((device, stream)), mut parts) = (gpu, parts.to_vec()) else {
        return Ok((parts.to_vec(), None));
    };
    let arrays = parts.iter_mut().flat_map(|part| {
        let offsets = part.bags.as_mut().map(|(offsets, _)| offsets.as_array("offsets", false));
        let weights = part.weights.as_mut().map(|weights| weights.as_array("weights", false));
        [Some(part.keys.as_array("keys", false)), offsets, weights].into_iter().flatten()
    });
    let (addresses, arrays): (Vec<_>, Vec<_>) = arrays.unzip();
    // SAFETY: see the module.
    let mirror = unsafe { Mirror::new(device, stream, &arrays) }?;
    addresses.into_iter().for_each(|address| *address = mirror.on_host(*address));
    Ok((parts, Some(mirror)))
}

/// Says whether a cache ran the call. If not, it has changed no table.
pub unsafe fn run(parts: &[TableArgs], gpu @ (device, stream): Gpu) -> Result<bool> {
    let (store, kind) = (parts[0].table.store(), parts[0].kind);
    let cache = store.backend().cache_of(parts.iter().map(|part| part.table.handle()));
    let Some(cache) = cache.filter(|it| std::ptr::eq(it.device(), device) && kind != Kind::Write) else {
        return Ok(false);
    };
    let (mut parts, mut buffers) = (parts.to_vec(), Vec::new());
    for part in &mut parts {
        if part.state.is_some() || part.found.is_some() || !is_on(device, kind.rows_name(), part.rows)? {
            return Ok(false);
        }
        require!(
            part.bags.is_some() || part.weights.is_none(),
            "weights need offsets: they weigh the keys of bags"
        );
        let are_there = part.weights.map_or(Ok(false), |weights| is_on(device, "weights", weights))?;
        let weights = part.weights.take_if(|_| are_there).map(|weights| (weights.address, weights.len));
        buffers.push(Buffers { rows: (part.rows.address, part.rows.len, part.stride), weights });
    }
    let span = args::span(&parts);
    // SAFETY: see the module. The buffers have been found to be on the cache's device.
    unsafe {
        let (parts, _mirror) = on_host(&parts, Some(gpu))?;
        let given = try_map(parts.iter().zip(buffers), |(part, buffers)| {
            Part::of_keys(part.table.handle(), part.keys()?).with_buffers(
                kind.rows_name(),
                buffers,
                part.missing,
            )
        })?;
        store.enter()?;
        args::traced(&parts, span, || match kind {
            Kind::Update => cache.update(&given, stream),
            Kind::Accumulate => cache.accumulate(&given, stream),
            _ => cache.read(&given, stream),
        })
    }
}

/// Has their cache plan the reads, or else passes the hint on to the store.
pub unsafe fn prefetch(parts: &[TableArgs], gpu: Option<Gpu>) -> Result<()> {
    let (store, span) = (parts[0].table.store(), Span::call(Layer::Binding, "prefetch"));
    let unweighted = Vec::from_iter(parts.iter().map(|part| TableArgs { weights: None, ..part.clone() }));
    // SAFETY: see the module.
    unsafe {
        let (parts, _mirror) = on_host(&unweighted, gpu)?;
        let given = try_map(&parts, |part| Ok(Part::of_keys(part.table.check_alive()?, part.keys()?)))?;
        let cache = store.backend().cache_of(parts.iter().map(|part| part.table.handle()));
        args::traced(&parts, span, || match cache.map_or(Ok(false), |cache| cache.prefetch(&given))? {
            true => Ok(()),
            false => parts
                .iter()
                .try_for_each(|part| store.backend().prefetch(part.table.handle(), part.keys.get())),
        })
    }
}
