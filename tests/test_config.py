import pytest


@pytest.fixture
def plan(saved, tmp_path, command):
    def run(settings, *words):
        job = (
            f"model = '{saved}/model.truelift'\naudience = '{saved}/audience.csv'\nout = '{tmp_path}/a.csv'\n"
        )
        (tmp_path / "job.toml").write_text(
            f"{job}json = true\n{settings}", encoding="utf-8-sig", newline="\r\n"
        )
        return command("plan", "--config", tmp_path / "job.toml", *words)

    return run


def test_a_job_file_gives_what_its_flags_would_and_flags_override_it(plan):
    settings = "margin = 20\nsend_cost = 0.01\nbudget = '5%'\n[cost]\ncoupon = 8"
    assert (
        plan(settings).json
        == plan("", "--margin", 20, "--cost", 8, "--send-cost", 0.01, "--budget", 100).json
    )
    assert (
        plan(settings, "--budget", 7, "--cost", 1).json
        == plan("margin = 20\ncost = 1\nsend-cost = 0.01\nbudget = 7").json
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("margin = 20\nbugdet = 5", "Did you mean 'budget'"),
        ("margin = 30%", "Put text in quotes"),
        ("margin = [1, 2]", "takes one value"),
        ("margin = 20\naccept-shift = 'no'", "true or false"),
        ("margin = 20\nsend-cost = 1\nsend_cost = 2", "twice"),
        ("margin = 20\nbudget = 0.3", "could be a share"),
    ],
)
def test_a_faulty_job_file_is_refused(plan, settings, message):
    done = plan(settings)
    assert done.status == 2
    assert message in done.err
