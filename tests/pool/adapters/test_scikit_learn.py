import pytest
from pools import notes, script

pytestmark = [pytest.mark.libraries, pytest.mark.slurm]

SEARCH = """
import joblib, monarch_hpc.pool
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC

def score(model, x, y):
    note(sys.argv[1], socket.gethostname())
    return model.score(x, y)

def search(jobs):
    grid = {"C": [0.1, 1, 10], "gamma": [1e-4, 1e-3, 1e-2]}
    found = GridSearchCV(SVC(), grid, scoring=score, n_jobs=jobs).fit(*load_digits(return_X_y=True))
    return found.best_params_, list(found.cv_results_["mean_test_score"])

with joblib.parallel_config(backend="monarch", **json.loads(sys.argv[2])):
    found = search(-1)
assert found == search(1)
"""


def test_a_grid_search_takes_the_whole_allocation_or_jobs_of_its_own(lab):
    user = lab.up(2)
    user.run("salloc", "-N2", "-c2", "python", script(user, SEARCH), "held", "{}")
    assert {host for (host,) in notes(user.folder / "held")[:45]} == {"node1", "node2"}
    user.run("python", "script.py", "grown", '{"scheduler": "slurm", "max_hosts": 2}')
    assert {host for (host,) in notes(user.folder / "grown")[:45]} <= {"node1", "node2"}
    lab.assert_clean()
