//! Small rows against the `half` crate, on every kernel set.

use half::{bf16, f16};
use recore_engine::*;

use crate::{Fixture, exec, keys, noise, scramble};

fn table(kernels: Kernels, dtype: DType, width: usize) -> Fixture {
    let engine = Engine::new(exec(1, kernels), None, None).unwrap();
    let settings = Settings {
        dtype,
        optimizer: Optimizer::Sgd(Sgd { lr: 1.0, ..Sgd::default() }),
        ..Settings::default()
    };
    Fixture { table: engine.create_table("t", width, settings.into(), false).unwrap(), engine }
}

#[test]
fn a_write_rounds_to_the_nearest_and_stops_at_the_largest() {
    // Every value of both types, the ties between neighbours, what lies just beside those, and others at random.
    let exact =
        (0..=u16::MAX).flat_map(|bits| [f16::from_bits(bits).to_f32(), bf16::from_bits(bits).to_f32()]);
    let near = exact
        .flat_map(|it| [0, 0xfff, 0x1000, 0x1001, 0x7fff, 0x8000, 0x8001].map(|more| it.to_bits() | more));
    let random = (0..1 << 17).map(|at| (scramble(at, 3) >> 32) as u32);
    let mut values: Vec<f32> = near.chain(random).map(f32::from_bits).collect();
    values.truncate(values.len() / 37 * 37);
    let ids: Vec<u64> = (0..values.len() as u64 / 37).collect();
    let nearest = |dtype, value| match dtype {
        DType::F16 => f32::from(f16::from_f32(value)),
        _ => bf16::from_f32(value).into(),
    };
    let types: [(_, f32); 2] = [(DType::F16, f16::MAX.into()), (DType::Bf16, bf16::MAX.into())];
    for (kernels, (dtype, largest)) in
        Kernels::available().into_iter().flat_map(|it| types.map(|of| (it, of)))
    {
        let table = table(kernels, dtype, 37);
        table.write(keys(&ids), &values);
        for (&value, read) in values.iter().zip(table.lookup(keys(&ids))) {
            let wanted =
                nearest(dtype, if value.is_finite() { value.clamp(-largest, largest) } else { value });
            assert!(
                read.to_bits() == wanted.to_bits() || read.is_nan() && wanted.is_nan(),
                "{value:e} as {dtype:?}"
            );
        }
    }
}

#[test]
fn steps_too_small_to_round_to_add_up_on_average() {
    // The second start is subnormal in float16.
    for (dtype, start, step) in
        [(DType::F16, 1.0, 1e-5), (DType::F16, 2f32.powi(-18), 1e-8), (DType::Bf16, 1.0, 1e-4)]
    {
        let ids: Vec<u64> = (0..200).collect();
        let train = |kernels| {
            let table = table(kernels, dtype, 50);
            table.write(keys(&ids), &[start; 10_000]);
            (0..100).for_each(|_| table.update(keys(&ids), &[-step; 10_000]));
            table.lookup(keys(&ids))
        };
        let rows = train(Kernels::best());
        let moved = rows.iter().map(|&value| f64::from(value - start)).sum::<f64>() / 10_000.0;
        assert!((moved / f64::from(100.0 * step) - 1.0).abs() < 0.04, "{dtype:?} moved by {moved}");
        assert!(Kernels::available().into_iter().all(|kernels| train(kernels) == rows));
    }
}

#[test]
fn int8_rows_are_within_half_a_level_and_cannot_be_trained() {
    let (ids, rows) = (Vec::from_iter(0..100), noise(5, 100 * 70));
    let read = |kernels| {
        let table = table(kernels, DType::Int8, 70);
        table.write(keys(&ids), &rows);
        table.lookup(keys(&ids))
    };
    let best = read(Kernels::best());
    assert!(best.iter().zip(&rows).all(|(read, value)| (read - value).abs() <= 1.001 / 255.0));
    assert!(Kernels::available().into_iter().all(|kernels| read(kernels) == best));

    let table = table(Kernels::best(), DType::Int8, 2);
    let matrix = |rows| table.matrix(&keys(&[1]), rows);
    assert!(Gradients::new(table.table.clone(), keys(&[1]), matrix(&[1.0, 1.0])).is_err());
    assert!(Write::new(table.table.clone(), keys(&[1]), matrix(&[1.0, f32::NAN]), None).is_err());
}
