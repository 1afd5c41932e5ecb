import warnings

from lightning_dataperf.util.log import say, warn_fallback


def test_users_text_stays_on_one_line_with_no_control_characters(said):
    say("a\x1b[2J\nb é")
    assert said() == ["[dataperf] a\\x1b[2J b é"]


def test_a_fallback_does_not_raise_when_warnings_are_errors(said, caplog):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warn_fallback("it broke", ValueError("why"))
    assert said("it broke (ValueError: why)")
    caplog.clear()  # Or it would count as a fallback that nobody asked for.
