"""What tests/standin's module of this name gives a history, on a real GPU."""

import random

import torch

streams = {None: torch.cuda.default_stream()}
delays = random.Random()


def new_stream():
    made = torch.cuda.Stream()
    return streams.setdefault(made.cuda_stream, made).cuda_stream


stream = new_stream()


def run(on):
    streams[on].synchronize()


def shuffle(seed, eagerness):
    delays.seed(seed)


class OnGpu:
    """Device memory that the stream has yet to fill, perhaps behind a slow kernel."""

    def __init__(self, values, owner, on):
        with torch.cuda.stream(streams[on]):
            torch.cuda._sleep(delays.choice([0] * 9 + [2_000_000]))
            self.like, self.tensor = (
                values,
                torch.from_numpy(values).pin_memory().to(owner, non_blocking=True),
            )
        self.address = self.tensor.data_ptr()

    def fill(self, values, on):
        with torch.cuda.stream(streams[on]):
            self.tensor.copy_(torch.from_numpy(values).pin_memory(), non_blocking=True)

    def will_see(self, on):
        with torch.cuda.stream(streams[on]):
            return self.tensor.to("cpu", non_blocking=True).numpy()

    def free(self):
        torch.cuda.synchronize()
        del self.tensor
