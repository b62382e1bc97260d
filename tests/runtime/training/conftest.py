import language
import pytest


def exported(build):
    @pytest.fixture(scope="session", name=build.__name__)
    def fixture(tmp_path_factory):
        """The folder, and the model in PyTorch."""
        folder = tmp_path_factory.mktemp(build.__name__)
        return folder, build(folder)

    return fixture


llama, gpt2, bert, t5 = map(exported, (language.llama, language.gpt2, language.bert, language.t5))


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
