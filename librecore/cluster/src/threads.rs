//! Asking several servers at once.

use recore_common::{Result, error};

/// Side by side, so that any number of frozen servers take one timeout.
pub fn for_each_at_once<I: Send, T: Send>(
    items: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> Result<T> + Sync,
) -> Vec<Result<T>> {
    std::thread::scope(|scope| {
        let start = |item| std::thread::Builder::new().spawn_scoped(scope, || work(item));
        let threads: Vec<_> = items.into_iter().map(start).collect();
        let refused = |cause| error!(OutOfMemory, "the system refused a thread: {cause}");
        threads.into_iter().map(|it| it.map_err(refused)?.join().expect("a call does not panic")).collect()
    })
}
