//! Runs `sql-tests/` and `examples/` through the shell, and checks the generated reference.

use std::fs;
use std::path::{Path, PathBuf};

use datafusion::execution::SessionStateBuilder;
use datafusion_cuda::SessionStateBuilderExt;

use crate::suite::{Device, ROOT, Result, Suite, stdout_of};

pub fn add(suite: &mut Suite) {
    for (name, path) in files("sql-tests", "slt") {
        let odd_path = path.clone();
        suite.for_each_device(&format!("slt::{name}"), move |device| {
            slt(device, &path, &[])
        });
        suite.for_each_device(&format!("slt_odd::{name}"), move |device| {
            slt(device, &odd_path, &["--rc", "sql-tests/odd-settings.sql"])
        });
    }
    for (name, path) in files("examples", "sql") {
        suite.for_each_device(&format!("example::{name}"), move |device| {
            example(device, &path)
        });
    }
    suite.test("reference::is_current", reference_is_current);
    suite.test(
        "reference::covers_every_function",
        every_function_is_documented,
    );
}

/// The files under `folder`, each with a name for its test.
fn files(folder: &str, extension: &str) -> Vec<(String, PathBuf)> {
    let folder = format!("{ROOT}/{folder}");
    let pattern = format!("{}/**/*.{extension}", glob::Pattern::escape(&folder));
    let named = |path: PathBuf| {
        let name = path.strip_prefix(&folder).unwrap().with_extension("");
        (name.display().to_string().replace('/', "::"), path)
    };
    glob::glob(&pattern)
        .unwrap()
        .map(|path| named(path.unwrap()))
        .collect()
}

fn slt(device: Device, path: &Path, flags: &[&str]) -> Result {
    let mut shell = device.shell();
    shell
        .args(flags)
        .args(device.is_gpu().then_some("--expect-gpu"));
    assert!(stdout_of(shell.arg("--slt").arg(path))?.starts_with("ok"));
    Ok(())
}

/// Runs in an empty folder: an example needs no input files, and may write some.
fn example(device: Device, path: &Path) -> Result {
    let folder = tempfile::tempdir()?;
    let mut shell = device.shell();
    shell
        .current_dir(&folder)
        .args(["--format", "nd-json", "-f"])
        .arg(path);
    assert!(
        !stdout_of(&mut shell)?.is_empty(),
        "the example printed no rows"
    );
    Ok(())
}

async fn reference_is_current() -> Result {
    let stored = fs::read_to_string(format!("{ROOT}/docs/sql-reference.md"))?;
    assert!(
        stored == stdout_of(Device::CPU.shell().arg("--reference"))?,
        "run: cargo run --release -- --reference > docs/sql-reference.md"
    );
    Ok(())
}

async fn every_function_is_documented() -> Result {
    let state = SessionStateBuilder::new().with_cuda().build();
    let scalars = state.scalar_functions().values().map(|udf| udf.name());
    let aggregates = state.aggregate_functions().values().map(|udaf| udaf.name());
    let tables = state.table_functions().keys().map(String::as_str);
    let reference = datafusion_cuda::sql_reference();
    for name in scalars.chain(aggregates).chain(tables) {
        assert!(
            reference.contains(&format!("### `{name}`")),
            "{name} has no documentation"
        );
    }
    Ok(())
}
