from prsflow.core.diagnostics import Message, SampleCount, create_warning, format_diagnostics


def test_a_small_count_hides_every_count_of_its_message():
    levels = [
        Message("{name}: {count:,}", name=name, count=SampleCount(count))
        for name, count in (("a", 3), ("b", 1200))
    ]
    message = Message("{levels} at {variant_count} variants", levels=levels, variant_count=4)
    assert message.render() == "a: 3, b: 1,200 at 4 variants"
    assert message.render(10) == "a: <10, b: ≥10 at 4 variants"
    assert message.render(3) == message.render()


def test_users_text_is_not_a_template():
    diagnostic = create_warning("example", "Column '{column}'.", column="{age}", trait="y")
    assert format_diagnostics([diagnostic, diagnostic]) == ["Warning (y): Column '{age}'."]
