"""Among many seeds, one that fails keeps its position and the others continue."""

import math

import pytest

import charrnn
from charrnn.generation import generate
from charrnn.generation.options import SampleOptions
from charrnn.generation.stopping import join_chunks


def generate_samples(model, batches, keep_going=True, seed_errors=None, **options):
    options = SampleOptions(count=2, rng_seed=0, **options)
    return list(
        join_chunks(
            generate.generate(
                model, batches, options, keep_going=keep_going, seed_errors=seed_errors
            )
        )
    )


@pytest.mark.parametrize("extra_options", [{}, {"best": True}, {"novel": True}])
def test_unsatisfiable_seed_does_not_affect_other_seeds(extra_options, trained, caplog):
    model, options = trained(lines=True), {"match": "[bk].*", **extra_options}
    results = generate_samples(model, [["ba", "zo"], ["a\nb", "ki"]], **options)
    assert [x.seed for x in results[::2]] == ["ba", "zo", "a\nb", "ki"]
    assert [x.finish for x in results] == ["end"] * 2 + ["error"] * 4 + ["end"] * 2
    assert all(not x.text and math.isnan(x.bits) for x in results[2:6])
    assert [x.getMessage()[:6] for x in caplog.records] == ["seed 2", "seed 3"]
    healthy = generate_samples(model, [["ba", "bo"], ["be", "ki"]], **options)
    assert [x.text for x in results[:2] + results[6:]] == [
        x.text for x in healthy[:2] + healthy[6:]
    ]
    with pytest.raises(charrnn.SettingError, match="after 'zo'"):
        generate_samples(model, [["ba", "zo"]], keep_going=False, **options)


def test_seed_keeps_partial_results(trained, caplog):
    results = generate_samples(trained(lines=True), [["ka", "bo"]], match="kaz|bo[zk]", novel=True)
    assert [x.finish for x in results] == ["end", "error", "end", "end"]
    assert "seed 1, 'ka': found only 1 of 2" in caplog.text


def test_unreadable_seed_keeps_its_position(trained, caplog):
    results = generate_samples(
        trained(), [["A"], ["caf", "The"]], seed_errors={1: "line 2 is not UTF-8"}, length=9
    )
    assert [len(x.text) for x in results] == [9, 9, 0, 0, 9, 9]
    assert "line 2 is not UTF-8" in caplog.text


def test_globally_unsatisfiable_pattern_raises(trained):
    with pytest.raises(charrnn.SettingError, match="model's characters"):
        generate_samples(trained(), [["A", "The"]], match="Ж")
