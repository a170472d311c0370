//! Results do not depend on the architecture, the kernel set or the number of threads.

use std::collections::HashMap;

use recore_engine::*;

use crate::{Fixture, keys, noise, scramble};

fn optimizers() -> [Optimizer; 5] {
    let adagrad = Adagrad { lr: 0.1, lr_decay: 0.1, ..Adagrad::default() };
    [
        Optimizer::Sgd(Sgd { lr: 0.1, weight_decay: 0.01, ..Sgd::default() }),
        Optimizer::Adagrad(adagrad),
        Optimizer::RowWiseAdagrad(adagrad),
        Optimizer::Adam(Adam { weight_decay: 0.1, decoupled_weight_decay: true, ..Adam::default() }),
        Optimizer::Ftrl(Ftrl { lr: 0.1, l1: 0.1, l2: 0.1, ..Ftrl::default() }),
    ]
}

/// Those whose state has optional parts.
fn variants() -> Vec<Optimizer> {
    let rmsprop = [(0.0, false), (0.9, false), (0.0, true), (0.9, true)]
        .map(|(momentum, centered)| Optimizer::RmsProp(RmsProp { momentum, centered, ..RmsProp::default() }));
    let others = [
        Optimizer::Sgd(Sgd { momentum: 0.9, dampening: 0.1, ..Sgd::default() }),
        Optimizer::Sgd(Sgd { momentum: 0.9, nesterov: true, ..Sgd::default() }),
        Optimizer::Adam(Adam { amsgrad: true, corrected_eps: true, ..Adam::default() }),
        Optimizer::Sgd(Sgd { momentum: 0.9, weight_decay: 0.1, keras: true, ..Sgd::default() }),
        Optimizer::Adagrad(Adagrad { keras: true, ..Adagrad::default() }),
        Optimizer::Adam(Adam { amsgrad: true, keras: true, ..Adam::default() }),
        Optimizer::RmsProp(RmsProp { momentum: 0.9, centered: true, keras: true, ..RmsProp::default() }),
        Optimizer::Ftrl(Ftrl { l1: 0.01, l2_shrinkage: 0.1, keras: true, ..Ftrl::default() }),
    ];
    rmsprop.into_iter().chain(others).collect()
}

const INITS: [Init; 3] = [
    Init::Uniform { low: -1.0, high: 2.0, seed: None },
    Init::Normal { mean: 0.5, std: 2.0, seed: None },
    Init::Xavier { gain: 1.0, fan_in: None, seed: Some(3) },
];

/// Trains, and returns all that was read along the way and the final rows.
fn train(table: &Fixture, count: usize) -> (Vec<f32>, HashMap<u64, Vec<f32>>) {
    let mut seen = Vec::new();
    for step in 0..3 {
        let ids: Vec<u64> = (0..count as u64).map(|at| (scramble(at, step) >> 32) % count as u64).collect();
        let (offsets, weights): (Vec<i64>, _) = ((0..=count as i64).step_by(4).collect(), noise(step, count));
        let weights = (step == 1).then(|| weights.as_slice().into());
        let bags = Bags {
            offsets: offsets.into(),
            weights,
            pooling: if step == 2 { Pooling::Mean } else { Pooling::Sum },
        };
        let bagged = Keys::new(&ids, Some(bags), None).unwrap();
        let pooled = table.lookup(bagged.clone());
        table.update(bagged, &pooled);
        seen.extend(pooled.into_iter().chain(table.lookup(keys(&ids))));
    }
    assert!(seen.iter().all(|value| value.is_finite()));
    (seen, table.scan(100))
}

#[test]
fn every_kernel_set_gives_the_portable_ones_bits() {
    let sets = Kernels::available();
    println!("kernel sets on this processor: {:?}", sets.iter().map(|set| set.name()).collect::<Vec<_>>());
    for width in (1..=35).chain([63, 64, 65, 128, 129, 1000, 4096]) {
        for (at, optimizer) in optimizers().into_iter().chain(variants()).enumerate() {
            let run =
                |kernels| train(&Fixture::new(1, kernels, width, optimizer, INITS[(width + at) % 3]), 40);
            let portable = run(sets[0]);
            for &set in &sets[1..] {
                assert!(run(set) == portable, "{} differs at width {width} with {optimizer:?}", set.name());
            }
        }
    }
}

#[test]
fn every_architecture_gives_the_same_bits() {
    let mut digest = 0;
    for width in [1, 7, 16, 32, 35, 64, 128, 129] {
        for (at, optimizer) in optimizers().into_iter().enumerate() {
            let table = Fixture::new(1, Kernels::best(), width, optimizer, INITS[(width + at) % 3]);
            let (seen, _) = train(&table, 40);
            digest = seen.iter().fold(digest, |digest, value| scramble(digest, value.to_bits().into()));
        }
    }
    assert_eq!(digest, 0xcf25_77cf_de9e_554d, "not what x86-64 gave when this was recorded");
}

#[test]
fn every_thread_count_gives_the_same_bits() {
    for optimizer in optimizers() {
        let run = |threads| train(&Fixture::new(threads, Kernels::best(), 16, optimizer, INITS[0]), 40_000);
        let alone = run(1);
        assert!([2, 7].into_iter().all(|threads| run(threads) == alone), "{optimizer:?}");
    }
}

#[test]
fn output_too_large_for_the_cache_equals_small_reads() {
    let table = Fixture::new(2, Kernels::best(), 64, Optimizer::default(), INITS[0]);
    let ids: Vec<u64> = (0..140_000).collect();
    table.write(keys(&ids[..60_000]), &noise(1, 60_000 * 64));
    let expected: Vec<f32> = ids.chunks(1000).flat_map(|ids| table.lookup(keys(ids))).collect();
    let singles = Bags { offsets: (0..=140_000).collect(), weights: None, pooling: Pooling::Mean };
    assert!(table.lookup(keys(&ids)) == expected);
    assert!(table.lookup(Keys::new(&ids, Some(singles), None).unwrap()) == expected);

    let weighted = Bags {
        offsets: (0..=140_000).collect(),
        weights: Some(vec![1.0; 140_000].into()),
        pooling: Pooling::Mean,
    };
    assert!(table.lookup(Keys::new(&ids, Some(weighted), None).unwrap()) == expected);

    accumulate(table.engine.exec(), table.gradients(keys(&ids), &expected), false).unwrap();
    _ = table.engine.apply(Mutation::SetRate(&table.table, 1.0)).unwrap();
    table.engine.apply(Mutation::Step { tables: std::slice::from_ref(&table.table), keeps: false }).unwrap();
    assert!(table.lookup(keys(&ids)).iter().all(|&value| value == 0.0));
}
