from cumulus_predictor.catalogue.models import catalogue_names


def test_the_whole_catalogue_is_listed(cumulus):
    listed = {model["name"]: model for model in cumulus("models --json").json}
    assert sorted(listed) == sorted(catalogue_names())
    assert (listed["sdxl"]["kind"], listed["gpt2"]["kind"]) == ("diffusion", "transformer")


def test_a_word_finds_a_model_by_any_of_its_names(cumulus):
    _, row = cumulus("models meta-llama-3.1-8B").out.splitlines()
    assert row.split()[:3] == ["llama-3.1-8b", "transformer", "8.0B"]


def test_a_word_that_finds_nothing_gets_a_suggestion(cumulus):
    result = cumulus("models mistrall")
    assert result.status == 2
    assert "Did you mean 'mistral-7b'" in result.err
