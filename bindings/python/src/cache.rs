//! Caches on a GPU.

use pyo3::prelude::*;

handle!(Cache(recore_cache), recore_cache_free);

methods! {
    Cache:
    stats() -> String = fetch_text recore_cache_stats();
    close() = recore_cache_close();
}
