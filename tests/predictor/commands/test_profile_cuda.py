from pathlib import Path

import pytest

from cumulus.profiles.profile import Profile
from gpu import ON_STAND_IN, assert_only_measurements_are_history

pytestmark = pytest.mark.cuda


def test_peaks_are_near_their_predictions(cumulus):
    rows = ["small,1,16,plain,false", "small,1,16,lightning,false", "small,1,16,plain,true"]
    Path("sweep.csv").write_text("\n".join(["model,batch_size,sequence_length,loop,expandable_segments", *rows]))
    Path("small/config.json").write_text(
        Path("small/config.json").read_text().replace("1024", "256").replace("32000", "8000")
    )

    outcomes = cumulus("profile --from sweep.csv --no-train --json").json

    assert [outcome["status"] for outcome in outcomes] == ["stand-in" if ON_STAND_IN else "measured"] * 3, outcomes
    profiles = [Profile.from_dict(outcome["profile"]) for outcome in outcomes]
    for outcome, profile in zip(outcomes, profiles, strict=True):
        assert profile.allocated_bytes == pytest.approx(outcome["predicted"]["allocated_bytes"], rel=0.2)
        assert profile.allocated_bytes <= profile.reserved_bytes <= (profile.device_bytes or profile.reserved_bytes)
    assert [profile.allocator_settings for profile in profiles] == [None, None, "expandable_segments:True"]
    assert_only_measurements_are_history(profiles)
