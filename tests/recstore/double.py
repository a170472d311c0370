"""A double of RecStore's servers, with the faults that its interfaces describe."""

import socketserver
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
from clients import M, decode, encode

METHODS = ["GetParameter", "PutParameter", "UpdateParameter", "InitEmbeddingTable", "Command"]


class Double:
    """Every row comes back `width` wide, updates drop a key's top 8 bits, and nothing clears it.

    One that `copies` applies an update to a copy of a row, as the HYBRID and CCEH engines do.
    """

    def __init__(self, width=16, port=0, copies=False):
        self.width, self.rows, self.names, self.calls, self.lock = width, {}, set(), [], threading.Lock()
        #: Once it is full, it drops every row that it would have to allocate.
        self.copies, self.is_full = copies, False
        #: Called with each method's name, its response and gRPC's context, once the work is done.
        self.meddle = lambda method, response, context: None
        handlers = {method: grpc.unary_unary_rpc_method_handler(self._handler(method)) for method in METHODS}
        service = grpc.method_handlers_generic_handler("recstoreps.ParameterService", handlers)
        self.server = grpc.server(ThreadPoolExecutor(4), [service])
        self.port = self.server.add_insecure_port(f"127.0.0.1:{port}")
        self.address = f"127.0.0.1:{self.port}"
        self.server.start()

    def close(self):
        self.server.stop(None).wait()

    def _handler(self, method):
        def handle(message, context):
            with self.lock:
                fields = getattr(self, method)(M[f"{method}Request"].FromString(message))
            self.meddle(method, response := M[f"{method}Response"](**fields), context)
            return response.SerializeToString()

        return handle

    def GetParameter(self, request):
        keys = np.frombuffer(request.keys, "<u8").tolist()
        self.calls.append(("get", len(keys)))
        assert keys, "an empty get ends RecStore's server"
        return {"parameter_value": encode([(key, self.rows.get(key, [])) for key in keys])}

    def _wide(self, row):
        return np.concatenate([np.array(row, "<f4"), np.full(self.width, 7, "<f4")])[: self.width]

    def PutParameter(self, request):
        self.calls.append(("put", len(items := decode(request.parameter_value))))
        self.rows |= {key: self._wide(row) for key, row in items if not self.is_full}
        return {}

    def UpdateParameter(self, request):
        self.calls.append(("update", len(items := decode(request.gradients))))
        if request.table_name not in self.names:
            return {"success": False}
        for key, grad in items:
            step = np.float32(0.01) * np.float32(grad)[: self.width]
            if (row := self.rows.get(key % 2**56)) is None and not self.is_full:
                self.rows[key % 2**56] = np.pad(-step, (0, self.width - len(step)))
            elif row is not None and not self.copies:
                row[: len(step)] -= step
        return {"success": True}

    def InitEmbeddingTable(self, request):
        self.names.add(request.table_name)
        return {"success": True}

    def Command(self, request):
        assert request.command < 4, "an unknown command ends RecStore's server"
        return {}


class BrpcDouble(Double):
    """It speaks only bRPC. `meddle` gets a reply's meta in place of gRPC's context."""

    def __init__(self, **options):
        super().__init__(**options)
        super().close()
        self.server = socketserver.ThreadingTCPServer(
            ("127.0.0.1", 0), lambda socket, *_: self._serve(socket)
        )
        self.server.daemon_threads, self.address = True, f"127.0.0.1:{self.server.server_address[1]}"
        threading.Thread(target=self.server.serve_forever, args=[0.02]).start()

    def close(self):
        self.server.shutdown()
        self.server.server_close()

    def _serve(self, socket):
        with socket.makefile("rb") as file:
            while (header := file.read(12)).startswith(b"PRPC"):
                size, meta_size = struct.unpack(">II", header[4:])
                meta, message = M["Meta"].FromString(file.read(meta_size)), file.read(size - meta_size)
                assert meta.request.service_name == "recstoreps_brpc.ParameterService"
                with self.lock:
                    method = meta.request.method_name
                    fields = getattr(self, method)(M[f"{method}Request"].FromString(message))
                rows, response = fields.pop("parameter_value", b""), M[f"{method}Response"](**fields)
                reply = M["Meta"](
                    response={"error_code": 0}, correlation_id=meta.correlation_id, attachment_size=len(rows)
                )
                self.meddle(method, response, reply)
                head, body = reply.SerializeToString(), response.SerializeToString() + rows
                socket.sendall(b"PRPC" + struct.pack(">II", len(head + body), len(head)) + head + body)
