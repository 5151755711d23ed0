from pathlib import Path

import pytest

from cumulus.vram.history import History

pytestmark = pytest.mark.cuda


def test_measured_peaks_are_near_their_predictions(cumulus):
    rows = ["small,8,512,plain,false", "small,8,512,lightning,false", "small,8,512,plain,true"]
    Path("sweep.csv").write_text("\n".join(["model,batch_size,sequence_length,loop,expandable_segments", *rows]))
    outcomes = cumulus("profile --from sweep.csv --no-train --json").json
    assert [(outcome["status"], outcome["reason"]) for outcome in outcomes] == [("measured", None)] * 3
    for outcome, profile in zip(outcomes, History().profiles(), strict=True):
        assert profile.allocated_bytes == pytest.approx(outcome["predicted"]["allocated_bytes"], rel=0.2)
        assert profile.allocated_bytes <= profile.reserved_bytes <= (profile.device_bytes or profile.reserved_bytes)
