"""Each way to drift and each look-alike in scripts/drifts.py, on real ranks."""

import json
import re
from pathlib import Path

import pytest

from tests.system.ranks.jobs import SCRIPTS, ranks

SCRIPT = SCRIPTS / "drifts.py"
# The weight, the cause and the line.
FAULTS = {
    # A rank sees these two by itself, but the other rank's checksums may show it first, in other words.
    "bypassed": ("0.weight", "bypass", "# the forward"),
    "bypassed_with_only_the_inner_model_attached": ("0.weight", "bypass", "# the forward"),
    "bypassed_beside_a_logged_loss": ("0.weight", "bypassed the wrapper", "# the forward"),
    "never_out_of_no_sync": ("0.weight", "ran under `no_sync()`", "opt.step()"),
    "mask_on_one_rank": ("2.weight", "only rank 1 writes to them", "# the mask"),
    "mask_on_the_last_steps": ("2.weight", "only rank 1 writes to them", "weight.data"),
    "mask_after_a_probe_on_one_rank": ("2.weight", "only rank 1 writes to them", "weight.data"),
    "mask_on_the_tenth_model": ("2.weight", "only rank 1 writes to them", "weight.data"),
    "own_mask_on_each_rank": ("0.weight", "each rank writes its own values", "mul_(mask)"),
    "rate_on_one_rank": ("0.weight", "`lr` is 0.001 on rank 0 and 0.0005 on rank 1", "opt.step()"),
    "state_on_one_rank": ("0.weight", "the optimizer's state differs", "opt.step()"),
    "weights_loaded_on_one_rank": ("0.weight", "something else wrote to them", "opt.step()"),
    "one_element_on_one_rank": ("0.weight", "something else wrote to them", "opt.step()"),
    "update_skipped_on_one_rank": ("0.weight", "rank 1 has taken", "opt.step()"),
    "unfrozen_after_wrapping": ("0.weight", "their gradients differ", "opt.step()"),
    "pruned_by_local_scores": ("0.weight", "they kept different rows", "# the repair"),
}
HEALTHY = re.findall(r"^def (healthy\w*)", SCRIPT.read_text(), re.MULTILINE)


def play(*cases, size=2, folder=".", **options):
    with ranks(*[[SCRIPT, *cases]] * size, folder=folder, **options) as started:
        for rank in started:
            assert rank.wait() == 0, rank.said
    return [json.loads(Path(folder, f"rank{rank}.json").read_text()) for rank in range(size)]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return play(folder=tmp_path_factory.mktemp("drifts"))


def drifts(result):
    return [finding for finding in result["findings"] if finding["kind"] == "replica_drift"]


@pytest.mark.parametrize("case", FAULTS)
def test_a_drift_is_named_on_both_ranks(results, case):
    weight, cause, line = FAULTS[case]
    for rank, result in enumerate(own[case] for own in results):
        assert not result["are_equal"] and result["has_same_bits"]
        (finding,) = drifts(result)
        assert set(result["threads"]) == {"MainThread"}
        assert finding["severity"] == ("warning" if "no_sync" in case else "critical")
        assert (finding["subject"], finding["rank"], result["check"]["state"]) == (weight, rank, "broken")
        assert cause in finding["message"] and line in finding["source"], finding["text"]


def test_a_rank_needs_no_checksum_to_see_that_it_bypasses_the_wrapper(results):
    cases = "bypassed", "bypassed_with_only_the_inner_model_attached"
    messages = [finding["message"] for own in results for case in cases for finding in drifts(own[case])]
    assert any("are not averaged: the forward bypasses the DDP wrapper" in message for message in messages)


def test_the_first_step_is_placed_between_two_checksums(results):
    (finding,) = drifts(results[0]["mask_on_one_rank"])
    assert finding["notes"][0] == "they were equal after step 48, and differed after step 56"


def test_steps_that_one_rank_takes_alone_and_undoes_leave_nothing_open(results):
    for result in (own["range_test_on_one_rank"] for own in results):
        assert (result["verdict"], result["check"]["state"]) == ("clean", "held")


def test_the_check_does_not_speak_for_a_head_outside_the_wrapper(results):
    result = results[0]["head_outside_the_wrapper"]
    assert (result["are_equal"], result["check"]["state"]) == (False, "unchecked")
    assert "also steps 2 tensors" in result["check"]["detail"]


@pytest.mark.parametrize("case", HEALTHY)
def test_a_look_alike_is_quiet(results, case):
    for result in (own[case] for own in results):
        assert (drifts(result), result["verdict"], result["has_same_bits"]) == ([], "clean", True)
        # After a join, the ranks' counts no longer tell which steps belong together.
        assert result["check"]["state"] == ("unchecked" if "join" in case else "held"), result["check"]


@pytest.mark.parametrize("store", ["rank 0", "file"])
def test_any_store_serves(store):
    first, _ = play("healthy", "rate_on_one_rank", store=store)
    assert first["healthy"]["check"]["state"] == "held" and drifts(first["rate_on_one_rank"])


def test_of_four_ranks_only_the_odd_one_reports():
    *others, last = (own["mask_on_one_rank"] for own in play("mask_on_one_rank", size=4))
    assert [drifts(result) for result in others] == [[], [], []]
    assert "differs between rank 3 and ranks 0 and 1, which agree" in drifts(last)[0]["message"]
