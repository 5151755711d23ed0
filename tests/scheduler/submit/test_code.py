import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from cumulus.errors import InputError
from cumulus_scheduler.submit.bundling.code import collect, find_script


@pytest.fixture
def project(tmp_path, monkeypatch):
    folder = tmp_path / "project"
    folder.mkdir()
    monkeypatch.chdir(folder)
    return folder


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(textwrap.dedent(text))


def bundle(script="main.py", limit_bytes=2**20, **options):
    return collect(find_script(script), limit_bytes=limit_bytes, **options)


def names(script="main.py", **options):
    return {str(file) for file in bundle(script, **options).files} - {script}


def run_copy(made, folder, *args):
    made.copy_to(folder)
    done = subprocess.run([sys.executable, "-S", made.script, *args], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_the_copy_runs_with_its_imports_packages_and_data(project, tmp_path):
    needed = {
        "data.py": "from utils.helpers import two",
        "utils/helpers.py": "two = 2",
        "nets/__init__.py": "from .small import width",
        "nets/small.py": "from pathlib import Path\nwidth = Path(__file__).with_name('width.txt').read_text()",
        "nets/width.txt": "64",
        "nets/unused/deep.py": "",
        "config.yaml": "fast",
    }
    write(needed | {"other.py": "", "notes.txt": "", "nets/__pycache__/small.pyc": "", "utils/dump.bin": ""})
    write({"main.py": "import data, nets\nprint(data.two, nets.width, open('config.yaml').read())"})

    assert names() == set(needed)
    assert run_copy(bundle(), tmp_path / "copy") == "2 64 fast"


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("open('data/a.csv')", "data/a.csv"),
        ("pd.read_csv('./data/a.csv')", "data/a.csv"),
        ("open(os.path.join('data', 'a.csv'))", "data/a.csv"),
        ("DATA = Path('data')\nopen(DATA / 'a.csv')", "data/a.csv"),
        ("HERE = os.path.dirname(os.path.abspath(__file__))\nopen(HERE + '/data/a.csv')", "data/a.csv"),
        ("(Path(__file__).resolve().parent / 'data' / 'b.csv').read_text()", "data/b.csv"),
        ("open(f'data/{name}.csv')", "data/a.csv data/b.csv"),
        ("open('data/%s.csv' % name)", "data/a.csv data/b.csv"),
        ("open('data/{}.csv'.format(name))", "data/a.csv data/b.csv"),
        ("for split in ['a', 'z']:\n  open(f'data/{split}.csv')", "data/a.csv"),
        ("glob.glob('data/*.csv')", "data/a.csv data/b.csv"),
        ("Path('data').rglob('*.png')", "data/cats/1.png"),
        ("ImageFolder('data')", "data/a.csv data/b.csv data/cats/1.png"),
        ("p.add_argument('--data-dir', default='data/cats')", "data/cats/1.png"),
        ("def main(vocabulary='vocab'): pass\nopen('vocab')", "vocab"),
        ("open(os.environ.get('TABLE', 'data/b.csv'))", "data/b.csv"),
        ("print(open('vocab').read())", "vocab"),
        ("torch.save(m, 'model.pt')\ntorch.load('model.pt')", "model.pt"),
        ("importlib.import_module('tools.one')", "tools/one.py"),
        ("importlib.import_module(f'tools.{name}')", "tools/one.py"),
        ("sys.path.insert(0, 'tools')\nimport one", "tools/one.py"),
        ("subprocess.run([sys.executable, 'tools/one.py'])", "tools/one.py"),
        ("batch['data']; split = 'data'; print('model.pt'); ', '.join(['data'])", ""),
        ("'''Reads data/a.csv'''\nname.endswith('model.pt')", ""),
        ("torch.save(m, 'model.pt')", ""),
        ("path = 'model.pt'\ntorch.save(m, path)", ""),
        ("open('vocab', 'w'); TrainingArguments(output_dir='data')", ""),
        ("open(f'{folder}/{name}'); open(os.path.join(os.path.dirname(__file__), name)); os.listdir('.')", ""),
        ("open('/etc/hostname'); open('x' * 9); open('" + "x" * 300 + ".csv'); open('a\\0.csv')", ""),
        ("import data, vocab", ""),
    ],
)
def test_files_are_found_from_how_the_code_names_them(project, code, expected):
    write(dict.fromkeys(["data/a.csv", "data/b.csv", "data/cats/1.png", "vocab", "model.pt", "tools/one.py"], ""))
    write({"main.py": code})
    assert names() == set(expected.split())


def test_the_script_is_not_run(project):
    write({"main.py": "import side\nopen('ran', 'w')", "side.py": "open('ran', 'w')"})
    assert names() == {"side.py"}
    assert not Path("ran").exists()


def test_settings_files_lead_to_the_files_and_modules_that_they_name(project):
    settings = "train: data/a.csv  # not data/b.csv\nmodel:\n  _target_: nets.big.Net\noutput_dir: runs\ndata:\n  x: 1"
    write({"main.py": "open('c.yaml')", "c.yaml": settings})
    write(dict.fromkeys(["data/a.csv", "data/b.csv", "nets/big.py", "runs/old.pt"], ""))
    assert names() == {"c.yaml", "data/a.csv", "nets/big.py"}


def test_arguments_name_files_from_where_the_user_stands(project, tmp_path):
    write({"scripts/go.py": "import sys\nprint(open(sys.argv[2]).read(), open('near.txt').read())"})
    write({"conf/a.yaml": "A", "conf/b.yaml": "", "conf/c.yaml": "", "scripts/near.txt": "near", "runs/old.pt": ""})
    args = ["--config", "conf/a.yaml", "--extra=conf/b.yaml", "--output-dir", "runs", ".", "", "--lr", "0.1"]

    made = bundle("scripts/go.py", args=args)

    assert set(map(str, made.files)) == {"go.py", "near.txt", "conf/a.yaml", "conf/b.yaml"}
    assert run_copy(made, tmp_path / "copy", *args) == "A near"


def test_the_root_widens_to_what_the_code_reaches_above_itself(project, tmp_path):
    code = "import sys, pathlib\nsys.path.insert(0, str(pathlib.Path(__file__).resolve().parents[1]))\nimport lib\n"
    write({"scripts/go.py": code + "print(lib.x, open('near.txt').read())", "scripts/near.txt": "near"})
    write({"lib/__init__.py": "x = 1", "unrelated.txt": ""})

    made = bundle("scripts/go.py")

    assert (made.root, made.script) == (project, Path("scripts/go.py"))
    assert Path("unrelated.txt") not in made.files
    assert run_copy(made, tmp_path / "copy") == "1 near"


def test_an_output_folder_travels_empty(project, tmp_path):
    write({"main.py": "open('out/new.txt', 'w')", "out/old.txt": ""})
    run_copy(bundle(), tmp_path / "copy")
    assert [file.name for file in (tmp_path / "copy/out").iterdir()] == ["new.txt"]


def test_patterns_work_as_in_gitignore(project):
    wanted = ["a.yaml", "deep/b.yaml", "data/a.csv", "models/a.pt", "models/x/y/b.pt", "data/keep.log"]
    others = ["data/sub/b.csv", "other/data/c.csv", "b.pt", "data/x.log", "models/__pycache__/c.pt", ".git/d.yaml"]
    write(dict.fromkeys([*wanted, *others, "main.py", "env/pyvenv.cfg", "env/lib/e.yaml"], ""))

    made = bundle(
        include=["*.yaml", "./data/*.csv", "models/**/*.pt", "*.log", "absent/*"], exclude=["*.log", "!keep.log"]
    )

    assert set(map(str, made.files)) == {*wanted, "main.py"}
    assert made.left_out == {"data/x.log": "matches exclude_patterns", "absent/*": f"matches no file in {project}"}


def test_exclusion_beats_detection_but_spares_the_script(project):
    write({"main.py": "import big\nopen('a.csv')", "big.py": "open('b.bin')", "a.csv": "", "b.bin": ""})
    assert bundle(exclude=["*.py", "a.csv"]).files == (Path("main.py"),)


def test_an_included_module_brings_its_imports(project):
    write({"main.py": "", "plugin.py": "import base", "base.py": ""})
    assert names(include=["plugin.py"]) == {"plugin.py", "base.py"}


@pytest.mark.parametrize("pattern", ["../data/*", "a\\"])
def test_a_bad_pattern_is_refused(project, pattern):
    write({"main.py": ""})
    with pytest.raises(InputError, match="include_patterns"):
        bundle(include=[pattern])


def test_secrets_stay_behind_unless_named(project):
    write({"main.py": "import pkg\nopen('.env')", "pkg/__init__.py": "", ".env": "A=1", "pkg/.env.local": ""})
    write({"pkg/tls.pem": "", "pkg/id_rsa": "", "pkg/account.json": '{"key": "-----BEGIN PRIVATE KEY-----"}'})
    Path("pkg/innocent.txt").symlink_to(project / ".env")

    assert names() == names(include=["*", "pkg/", "**/*.json"]) == {"pkg/__init__.py"}
    assert "secret" in bundle().left_out[".env"]
    assert names(include=["/.env", "*.pem", "account.json"], args=["--key", "pkg/id_rsa"]) == {
        *("pkg/__init__.py", ".env", "pkg/tls.pem", "pkg/account.json", "pkg/id_rsa")
    }


def test_too_much_is_refused_with_the_largest_files(project):
    write({"main.py": "os.listdir('data')", "data/huge.bin": "x" * 9000, "data/big.bin": "x" * 3000})
    with pytest.raises(InputError, match=r"limit of 10 KiB.*data/huge.bin \(9 KiB\), data/big.bin.*exclude_patterns"):
        bundle(limit_bytes=10240)
    assert bundle(limit_bytes=10240, exclude=["huge.bin"]).size_bytes == 3000 + len("os.listdir('data')")


@pytest.mark.parametrize("line", ["def f(:", "return 1"])
def test_a_syntax_error_is_refused_with_its_line(project, line):
    write({"main.py": f"import os\n\n{line}\n"})
    with pytest.raises(InputError, match="syntax error on line 3"):
        bundle()


def test_a_broken_module_travels_since_it_may_never_be_imported(project):
    write({"main.py": "import pkg", "pkg/__init__.py": "", "pkg/old.py": "print 'two'"})
    assert names() == {"pkg/__init__.py", "pkg/old.py"}


@pytest.mark.parametrize(("script", "problem"), [("absent.py", "is not a file"), (".", "is a folder")])
def test_a_script_must_be_a_file(project, script, problem):
    with pytest.raises(InputError, match=problem):
        bundle(script)


def test_copies_keep_times_and_modes_and_follow_links(project, tmp_path):
    write({"main.py": "os.listdir('data')", "../elsewhere/run.sh": "true"})
    os.utime("../elsewhere/run.sh", (1000, 1000))
    Path("../elsewhere/run.sh").chmod(0o750)
    Path("data").symlink_to("../elsewhere")
    Path("data/again").symlink_to(".")
    Path("data/broken").symlink_to("nowhere")
    os.mkfifo("data/pipe")

    made = bundle()
    made.copy_to(tmp_path / "copy")

    status = (tmp_path / "copy/data/run.sh").lstat()
    assert (status.st_mtime, status.st_mode) == (1000, 0o100750)
    assert not (tmp_path / "copy/data").is_symlink()
    assert set(made.left_out) == {"data/broken", "data/pipe"}


def test_the_digest_follows_names_and_contents_only(project):
    write({"main.py": "os.listdir('data')", "data/a": "1"})
    first = bundle().digest()
    os.utime("data/a", (5, 5))
    assert bundle().digest() == first
    write({"data/a": "2"})
    second = bundle().digest()
    Path("data/a").rename("data/b")
    assert len({first, second, bundle().digest()}) == 3
