"""The commands in the docs run, and print the lines that the docs show."""

import pytest

from benchmarks.transcripts import likes_of, pages_with_transcripts, refreshed


@pytest.mark.parametrize("page", pages_with_transcripts(), ids=lambda page: page.name)
def test_a_page_shows_real_output(page):
    text = page.read_text("utf-8")
    assert refreshed(text).splitlines() == text.splitlines(), "run python -m benchmarks.transcripts"


def test_a_stale_line_is_rewritten():
    page = '```console\n$ dojoc targets dojo-d1\nname = "dojo-d{}"\n```\n'
    assert refreshed(page.format(7)) == page.format(1)


def test_a_command_that_fails_unannounced_is_an_error():
    with pytest.raises(RuntimeError, match="ended with status 1"):
        refreshed("```console\n$ dojoc targets no-such-machine\n```\n")


def test_lines_are_matched_by_their_words():
    real = ["Fit   9 MiB", "Time  12.5 us a step", "Help  Twice the links: 9 us", "      Twice the compute: 10 us"]
    shown = ["Time  9 us a step", "Help  Twice the compute: 7 us", "      Twice the links: 8 us"]
    assert likes_of(shown, real) == real[1:]
    with pytest.raises(LookupError, match="Energy"):
        likes_of(["Energy  3 J"], real)
