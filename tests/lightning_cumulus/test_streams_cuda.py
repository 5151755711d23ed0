"""Streams of the `datasets` package, which is installed only beside PyTorch's CUDA build."""

import pytest
import torch
import toy

pytestmark = pytest.mark.cuda


class Wrapped(torch.utils.data.IterableDataset):
    def __init__(self, stream):
        self.streams = {"only": stream}

    def __iter__(self):
        return iter(self.streams["only"])

    def state_dict(self):
        return self.streams["only"].state_dict()

    def load_state_dict(self, state):
        self.streams["only"].load_state_dict(state)


def collate(rows):
    indices = torch.tensor([row["index"] for row in rows])
    return torch.sin(indices[:, None] * torch.arange(toy.FEATURES)), indices % 3, indices


@pytest.mark.parametrize(("wrap", "workers"), [(None, 0), (Wrapped, 0), (None, 2)])
def test_only_the_interrupted_epoch_of_a_stateful_stream_starts_in_the_middle(runs, wrap, workers):
    datasets = pytest.importorskip("datasets")
    from torchdata.stateful_dataloader import StatefulDataLoader

    def script(protection=None):
        toy.pl.seed_everything(1)
        stream = datasets.Dataset.from_dict({"index": range(24)}).to_iterable_dataset(num_shards=2).with_format("torch")
        options = {"num_workers": workers, "persistent_workers": bool(workers), "collate_fn": collate}
        loader = StatefulDataLoader(wrap(stream) if wrap else stream, toy.BATCH_SIZE, **options)
        toy.make_trainer({}, protection).fit(toy.Model(), loader)

    assert runs.execute(lambda: script([]), "stock") == 0
    assert [runs.execute(script, stop_at=place) for place in ("train 0 2", "train 1 5", None)] == [75, 75, 0]
    assert runs.trace() == runs.trace("stock")
