from scripts import api_reference


def test_the_reference_lists_the_public_names_as_they_are():
    """After `make format`, the page's diff shows what a change does to the public interface."""
    assert api_reference.PAGE.read_text() == api_reference.render()
