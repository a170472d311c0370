"""Copy engines and endpoints."""

from ._connection import Connection, Listener, descriptor_size
from ._copy import Copier
from ._endpoint import Endpoint
from ._region import Region

__all__ = ["Connection", "Copier", "Endpoint", "Listener", "Region", "descriptor_size"]
