"""The modules that earlier releases named in pickles, and where their contents are now."""

from recore._patching import alias_module

_MOVED = {
    "_modules": {
        "Embedding": "Embedding",
        "EmbeddingBag": "EmbeddingBag",
        "TableModule": "_nn.base.TableModule",
    },
    "_collections": {it: it for it in ("EmbeddingBagCollection", "EmbeddingCollection")},
    "_optimizer": {"Optimizer": "Optimizer"},
    "_prefetch": {"Prefetcher": "Prefetcher"},
    "_link": {"_restored": "_tables.table_state._unpickle"},
    "_weight": {"_restored": "_parameter.weight._unpickle"},
    "_saving": {"_new_home": "_tables.serialization._unpickle_store"},
    "_gradient": {"_Norm": "_parameter.gradient._Norm"},
    "_lookups": {it: f"_autograd.lookups.{it}" for it in ("Parts", "Pool", "Read")},
}

for _old, _names in _MOVED.items():
    alias_module("recore.torch", _old, _names)
