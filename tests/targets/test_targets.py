import onnx
import pytest
from support.graphs import RESNET, check

import convopt
from convopt.targets import find_target
from convopt.targets.catalogue import target_names
from convopt.targets.files import as_table, as_toml, built_in, built_in_names, from_table


@pytest.mark.thorough
@pytest.mark.parametrize("name", target_names())
def test_a_model_compiled_for_any_target_runs_here(name, tmp_path):
    (tmp_path / "copy.toml").write_text(as_toml(find_target(name)))
    assert find_target(tmp_path / "copy.toml") == find_target(name)
    check(onnx.load(RESNET), target=name)


def test_a_file_gives_only_what_differs_from_its_base(tmp_path):
    path = tmp_path / "board.toml"
    path.write_bytes(
        b'\xef\xbb\xbfbase = "x86-64-v3"\r\ncores = 1\r\nmultiply_rate = 1000000000\r\n'
    )
    target = find_target(path)
    assert (target.name, target.cores, target.lanes, target.multiply_rate) == ("board", 1, 8, 1e9)
    assert "multiply_rate" not in target.sources
    assert "add_rate" in target.sources


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lanes = 5", "lanes must be one of 4, 8, 16, not 5"),
        ("cores = true", "cores must be a whole number"),
        ("add_rate = inf", "add_rate must be a number"),
        ("sources = {core = 'x'}", "sources must be a table of this file's keys"),
        ("cores = 0", "cores must be a whole number above zero"),
        ("multiply_rate = nan", "multiply_rate must be a number"),
        ('add_rate = "fast"', "add_rate must be a number"),
        ("l2_byte = 1", r"l2_byte is not a known key \(did you mean l2_bytes"),
        ("array_rows = 4", "must be given together"),
        ("cores = ", "not valid TOML"),
    ],
)
def test_a_bad_file_names_its_fault(text, message, tmp_path):
    (tmp_path / "bad.toml").write_text(f'base = "cortex-a55"\n{text}\n')
    with pytest.raises(convopt.ConvoptError, match=f"bad.toml.*{message}"):
        find_target(tmp_path / "bad.toml")


@pytest.mark.parametrize("name", built_in_names())
def test_a_built_in_target_would_pass_the_check_that_it_is_spared(name):
    assert from_table(as_table(built_in(name))) == built_in(name)
