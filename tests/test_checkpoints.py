import functools
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from jaxgd import Callback, Checkpoint, Extras
from jaxgd._api.call import Call
from jaxgd._api.prepare import prepare
from jaxgd._checkpoint import schema, store
from jaxgd._run.begin import begin
from tests import saved_runs
from tests.common import DATA, ROOT, START, assert_same_run, fit, row_squared, squared, start_python

OPTIONS = {"batch_size": 7, "optimizer": optax.adam(0.01), "epochs": 6}


def contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.slow
@pytest.mark.parametrize("options", [OPTIONS, {"batch_size": 7}, {"learning_rate": 0.01}, {}])
def test_a_larger_budget_extends_the_run(tmp_path, options):
    run = lambda epochs, **more: fit(
        **options | {"epochs": epochs}, callbacks=[lambda run: run.record(n=run.step)], **more
    )
    run(1, checkpoint=tmp_path)
    extended, whole = run(6, checkpoint=tmp_path), run(6)
    assert_same_run(extended, whole)
    assert_array_equal(extended.history.metrics["n"], whole.history.metrics["n"])
    before = contents(tmp_path)
    assert_same_run(run(6, checkpoint=tmp_path), whole)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("options", [OPTIONS, {"learning_rate": 0.01}])
def test_jit_around_a_per_example_loss_continues(tmp_path, options):
    plain = jaxgd.per_example(squared)
    for epochs, loss in enumerate([plain, jax.jit(plain), jax.jit(jax.jit(plain)), plain], 1):
        result = fit(loss, **options | {"epochs": epochs}, checkpoint=tmp_path)
    assert_same_run(result, fit(plain, **options | {"epochs": 4}))

    doubled = functools.wraps(plain)(lambda *args: 2 * plain(*args))
    with pytest.raises(ValueError, match="differs in its loss"):
        fit(jax.jit(doubled), **options | {"epochs": 5}, checkpoint=tmp_path)


def test_a_result_loads_without_running(tmp_path):
    params = {"w": START, "scale": 1.0, "name": "model"}
    loss = lambda p, x, y, state: (
        squared(p["w"] * p["scale"], x, y),
        jax.random.split(state)[0],
        {"y": y.mean()},
    )
    options = {
        "extras": Extras(state=jax.random.key(0), aux=True),
        "constraints": jaxgd.Constraints(positive="scale"),
        "path": True,
    }
    jaxgd.minimize(loss, params, DATA, checkpoint=tmp_path, **options | OPTIONS | {"epochs": 2})
    result = jaxgd.minimize(loss, params, DATA, checkpoint=tmp_path, **options | OPTIONS)
    loaded = jaxgd.load(tmp_path, params)
    assert_same_run(loaded, result)
    assert_array_equal(loaded.history.params["scale"], result.history.params["scale"])
    assert loaded.message == result.message
    assert_array_equal(jaxgd.load(tmp_path).params["params['w']"], result.params["w"])
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        jaxgd.load(tmp_path / "absent")


def test_another_problem_is_refused_untouched(tmp_path):
    fit(checkpoint=tmp_path, **OPTIONS)
    before, y = contents(tmp_path), DATA[1].copy()
    y[31] += 0.01
    call = {"loss": row_squared, "params": START, "data": DATA, "checkpoint": tmp_path} | OPTIONS
    for difference, change in {
        "parameters": {"params": START + 1},
        "data": {"data": (DATA[0], y)},
        "loss": {"loss": jaxgd.per_example(lambda w, x, y: squared(w, x, y) + 1e-9 * (w @ w))},
        "optimizer": {"optimizer": optax.adam(0.01, b2=0.99)},
        "seed": {"seed": 1},
        "batching": {"batch_size": 8},
    }.items():
        with pytest.raises(ValueError, match=f"differs in its {difference}"):
            jaxgd.minimize(**call | change)
    assert contents(tmp_path) == before


def test_a_directory_of_other_files_is_refused(tmp_path):
    (tmp_path / "thesis.tex").write_text("text")
    with pytest.raises(ValueError, match=r"thesis\.tex"):
        fit(checkpoint=tmp_path, **OPTIONS)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


def test_a_truncated_save_gives_way_to_the_one_before(tmp_path):
    def truncate(save):
        largest = max(contents(save), key=lambda path: path.stat().st_size)
        largest.write_bytes(largest.read_bytes()[:100])

    for epochs in (1, 2):
        fit(checkpoint=tmp_path, **OPTIONS | {"epochs": epochs})
    truncate(max(tmp_path.iterdir()))
    with pytest.warns(UserWarning, match="damaged"):
        assert_same_run(fit(checkpoint=tmp_path, **OPTIONS), fit(**OPTIONS))
    for save in tmp_path.iterdir():
        truncate(save)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="Every checkpoint"):
        fit(checkpoint=tmp_path, **OPTIONS)
    assert contents(tmp_path) == before


def on_a_full_disk(directory):
    directory = Path(directory)
    fit(checkpoint=directory / "run", **OPTIONS | {"epochs": 2})
    before, expected = contents(directory / "run"), fit(**OPTIONS)
    for room in (0, 12_000):  # for nothing, and for part of a save
        (directory / "filler").write_bytes(b"")
        (directory / "filler").write_bytes(bytes(shutil.disk_usage(directory).free - room))
        with pytest.raises(OSError, match="Could not save") as error:
            fit(checkpoint=directory / "run", **OPTIONS)
        assert contents(directory / "run") == before and len(list(directory.glob("run/*"))) == 1
        assert_same_run(error.value.result, expected)
    (directory / "filler").unlink()
    assert_same_run(fit(checkpoint=directory / "run", **OPTIONS), expected)


@pytest.mark.slow
def test_a_full_disk_keeps_the_last_save_and_the_run(tmp_path):
    """The disk is a small one that only the child process sees."""
    mounted = [
        "unshare",
        "-Urm",
        "sh",
        "-c",
        'mount -t tmpfs -o size=2m disk "$0" && "$@"',
        tmp_path,
    ]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"]).returncode:
        pytest.skip("cannot mount a private file system")
    code = "import sys, tests.test_checkpoints as t; t.on_a_full_disk(sys.argv[1])"
    subprocess.run([*mounted, sys.executable, "-c", code, tmp_path], cwd=ROOT, check=True)


def test_two_runs_at_once_do_not_overwrite_each_other(tmp_path):
    other = OPTIONS | {"seed": 1}
    intruder = Callback(lambda _: fit(checkpoint=tmp_path, **other), epochs=6)
    with pytest.raises(FileExistsError, match="Another run") as error:
        fit(checkpoint=tmp_path, callbacks=[intruder], **OPTIONS)
    assert_same_run(error.value.result, fit(**OPTIONS))
    assert_same_run(jaxgd.load(tmp_path, START), fit(**other))


def test_a_later_format_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(store, "FORMAT", store.FORMAT + 1)
        fit(checkpoint=tmp_path, **OPTIONS)
    with pytest.raises(ValueError, match="Upgrade"):
        jaxgd.load(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", saved_runs.RUNS)
@pytest.mark.parametrize("version", range(1, store.FORMAT + 1))
def test_every_format_still_opens_and_continues(tmp_path, version, name):
    directory = shutil.copytree(ROOT / f"tests/fixtures/format-{version}" / name, tmp_path / name)
    run, call, steps = saved_runs.run, saved_runs.RUNS[name], saved_runs.SAVED_AT[name]
    loaded, again = jaxgd.load(directory, call["params"]), run(name, steps)
    assert loaded.steps == steps
    takes_other_steps = name == "lbfgs"  # than the release that saved it
    if takes_other_steps:
        assert_allclose(call["loss"](loaded.params), loaded.loss, rtol=1e-5)
    else:
        assert_allclose(loaded.params, again.params, rtol=1e-4)
        assert_allclose(loaded.history.loss, again.history.loss, rtol=1e-4)

    def doubled(*args, **state):
        value = call["loss"](*args, **state)
        return (2 * value[0], *value[1:]) if state else 2 * value

    with pytest.raises(ValueError, match="differs in its loss"):
        run(name, steps + 9, checkpoint=directory, loss=doubled)
    end = steps + (500 if takes_other_steps else 9)
    continued, whole = run(name, end, checkpoint=directory), run(name, end)
    assert_allclose(continued.params, whole.params, rtol=1e-3)
    if takes_other_steps:
        assert continued.converged
        assert_allclose(continued.history.loss[:steps], loaded.history.loss)
        return
    view = lambda r: (r.state, r.history.aux, r.history.validation_loss, r.history.loss[:3])
    jax.tree.map(lambda *pair: assert_allclose(*pair, rtol=1e-3), view(continued), view(whole))


@pytest.mark.parametrize("name", saved_runs.RUNS)
def test_the_schema_names_every_part_of_the_state(name):
    call = saved_runs.RUNS[name]
    problem, start, *_ = prepare(Call(**call))
    state = problem.apply(begin, start)
    arrays = schema.stored(schema.state_table(problem.method), state)
    assert len(arrays) == len(jax.tree.leaves(state))


LONG = OPTIONS | {"epochs": 2000, "stop": None}


def long_run(directory, seconds):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it

    def report(run):
        print(run.step, flush=True)
        time.sleep(0.02)

    fit(
        checkpoint=Checkpoint(directory, float(seconds)),
        callbacks=[Callback(report, steps=101)],
        **LONG,
    )


def launch(directory, seconds):
    code = "import sys, tests.test_checkpoints as t; t.long_run(*sys.argv[1:])"
    process = start_python("-c", code, directory, seconds)
    for _ in range(3):
        assert process.stdout.readline(), process.stderr.read()
    return process


@pytest.mark.slow
def test_kill_9_at_random_moments_and_during_a_save(tmp_path):
    for delay in [*np.random.default_rng(0).uniform(0, 0.4, 2), None]:
        with launch(tmp_path, 0) as process:
            time.sleep(delay or 0)
            while (
                delay is None and not list(tmp_path.glob("*.partial*")) and process.poll() is None
            ):
                time.sleep(0.001)
            process.kill()
        assert 0 < jaxgd.load(tmp_path).steps < 16_000
    assert_same_run(fit(checkpoint=tmp_path, **LONG), fit(**LONG))


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_still_ends_the_process(tmp_path, number):
    with launch(tmp_path, 1000) as process:
        process.send_signal(number)
        process.communicate()
    assert process.returncode == -number and 303 <= jaxgd.load(tmp_path).steps < 16_000
    assert_same_run(fit(checkpoint=tmp_path, **LONG), fit(**LONG))


def test_a_projected_optimizer_goes_on_from_a_release_in_which_it_stepped_otherwise(tmp_path):
    directory = shutil.copytree(ROOT / "tests/fixtures/format-1/projected", tmp_path / "run")
    saved, target = jaxgd.load(directory), np.array([3, 1.0])
    result = jaxgd.minimize(
        lambda x: ((x - target) ** 2).sum(),
        np.array([0, 1.0]),
        optimizer=optax.adam(0.1),
        constraints=jaxgd.Constraints(project=optax.projections.projection_l2_ball),
        max_steps=2000,
        checkpoint=directory,
    )
    assert_allclose(result.history.loss[:3], saved.history.loss)
    assert_allclose(result.params, target / np.linalg.norm(target), rtol=1e-3)
