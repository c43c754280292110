//! The shell's flags, formats and exit codes.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use crate::suite::{Device, Result, Suite, stdout_of};

pub fn add(suite: &mut Suite) {
    suite.test("shell::formats", formats);
    suite.test("shell::formats_without_rows", formats_without_rows);
    suite.test(
        "shell::one_header_for_many_batches",
        one_header_for_many_batches,
    );
    suite.test("shell::saved_on_windows", saved_on_windows);
    suite.test("shell::a_long_expression", a_long_expression);
    suite.test(
        "shell::a_radius_join_holds_the_smaller_file",
        a_radius_join_holds_the_smaller_file,
    );
    suite.test("shell::maxrows", maxrows);
    suite.test("shell::quiet", quiet);
    suite.test("shell::scripts_and_files", scripts_and_files);
    suite.test("shell::stops_at_a_failure", stops_at_a_failure);
    suite.test("shell::answers_a_pipe_at_once", answers_a_pipe_at_once);
    suite.test("shell::closed_pipe_is_no_error", closed_pipe_is_no_error);
    suite.test("shell::memory_limit", memory_limit);
    suite.test("shell::environment", environment);
    suite.test("shell::status_without_a_gpu", status_without_a_gpu);
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    suite.test(
        "shell::small_queries_load_no_driver",
        small_queries_load_no_driver,
    );
    suite.test(
        "shell::gpu_is_not_silently_replaced",
        gpu_is_not_silently_replaced,
    );
    suite.test("shell::slt_failures", slt_failures);
}

fn shell(args: &[&str]) -> Command {
    let mut command = Device::CPU.shell();
    command.args(args);
    command
}

fn printed(format: &str, sql: &str) -> Result<String> {
    stdout_of(&mut shell(&["--format", format, "-c", sql]))
}

/// Runs a command that must fail with `message`, and returns its standard output.
fn assert_fails(command: &mut Command, message: &str) -> Result<String> {
    let output = command.output()?;
    let stderr = String::from_utf8(output.stderr)?;
    assert!(
        matches!(output.status.code(), Some(1 | 2)),
        "{}",
        output.status
    );
    assert!(stderr.contains(message), "{stderr}");
    Ok(String::from_utf8(output.stdout)?)
}

async fn formats() -> Result {
    let sql = "SELECT 'a,b' AS s, [1.5, 2] AS l, NULL::INT AS n";
    let rule = "+-----+------------+------+\n";
    let table =
        format!("{rule}| s   | l          | n    |\n{rule}| a,b | [1.5, 2.0] | NULL |\n{rule}");
    let object = r#"{"s":"a,b","l":[1.5,2.0],"n":null}"#;
    assert_eq!(printed("table", sql)?, table);
    assert_eq!(printed("csv", sql)?, "s,l,n\n\"a,b\",\"[1.5, 2.0]\",\n");
    assert_eq!(printed("tsv", sql)?, "s\tl\tn\na,b\t[1.5, 2.0]\t\n");
    assert_eq!(printed("json", sql)?, format!("[{object}]\n"));
    assert_eq!(printed("nd-json", sql)?, format!("{object}\n"));
    Ok(())
}

async fn formats_without_rows() -> Result {
    let sql = "CREATE TABLE t (x INT); SELECT x FROM t";
    assert_eq!(printed("table", sql)?, "+---+\n| x |\n+---+\n+---+\n");
    assert_eq!(printed("csv", sql)?, "x\n");
    assert_eq!(printed("json", sql)?, "[]\n");
    assert_eq!(printed("nd-json", sql)?, "");
    Ok(())
}

const THREE_BATCHES: &str =
    "SET datafusion.execution.batch_size = 1; SELECT value FROM generate_series(1, 3)";

async fn one_header_for_many_batches() -> Result {
    assert_eq!(printed("csv", THREE_BATCHES)?, "value\n1\n2\n3\n");
    let array = "[{\"value\":1},{\"value\":2},{\"value\":3}]\n";
    assert_eq!(printed("json", THREE_BATCHES)?, array);
    Ok(())
}

async fn saved_on_windows() -> Result {
    let folder = tempfile::tempdir()?;
    let script = folder.path().join("script.sql");
    std::fs::write(&script, "\u{feff}-- One row.\r\nSELECT 1 AS one;\r\n")?;
    assert_eq!(
        stdout_of(shell(&["--format", "csv", "-f"]).arg(script))?,
        "one\n1\n"
    );
    Ok(())
}

async fn maxrows() -> Result {
    let text = stdout_of(&mut shell(&["--maxrows", "2", "-c", THREE_BATCHES]))?;
    assert!(text.contains("| 2 ") && !text.contains("| 3 "), "{text}");
    assert!(text.contains("1 more not shown"), "{text}");
    Ok(())
}

async fn quiet() -> Result {
    let remarks = shell(&["-c", "SELECT 1"]).output()?.stderr;
    assert!(remarks.starts_with(b"1 row in "));
    assert_eq!(shell(&["-q", "-c", "SELECT 1"]).output()?.stderr, b"");
    Ok(())
}

async fn scripts_and_files() -> Result {
    let folder = tempfile::tempdir()?;
    fs::write(
        folder.path().join("rc.sql"),
        "COPY (SELECT 'x;y' AS s) TO 'a.parquet';",
    )?;
    fs::write(
        folder.path().join("q.sql"),
        "-- a;\nSELECT s\nFROM 'a.parquet';\nSELECT 2 AS t",
    )?;
    let mut command = shell(&["--format", "csv", "--rc", "rc.sql", "-f", "q.sql"]);
    assert_eq!(stdout_of(command.current_dir(&folder))?, "s\nx;y\nt\n2\n");
    assert_fails(&mut shell(&["-f", "absent.sql"]), "cannot read absent.sql")?;
    Ok(())
}

async fn stops_at_a_failure() -> Result {
    let sql = "SELECT 1 AS a; SELECT absent; SELECT 3";
    let stdout = assert_fails(&mut shell(&["--format", "csv", "-c", sql]), "absent")?;
    assert_eq!(stdout, "a\n1\n");
    Ok(())
}

/// A program can drive the shell: each answer comes before the next statement is written.
async fn answers_a_pipe_at_once() -> Result {
    let mut command = shell(&["--format", "timing", "--keep-going"]);
    command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null());
    let mut child = command.spawn()?;
    let mut stdin = child.stdin.take().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    writeln!(stdin, "SELECT absent;")?;
    assert_eq!(lines.next().unwrap()?, "failed");
    for (sql, rows) in [
        ("SELECT ';\n' -- ;\nFROM range(5);", "5"),
        ("CREATE TABLE t (x INT);", "0"),
    ] {
        writeln!(stdin, "{sql}")?;
        let line = lines.next().unwrap()?;
        let (count, seconds) = line.split_once('\t').unwrap();
        assert_eq!(count, rows);
        assert!(seconds.parse::<f64>()? > 0.0);
    }
    write!(stdin, "SELECT 'the last needs no semicolon'")?;
    drop(stdin);
    assert!(lines.next().unwrap()?.starts_with("1\t"));
    assert_eq!(child.wait()?.code(), Some(1));
    Ok(())
}

/// The statements that follow are still run.
async fn closed_pipe_is_no_error() -> Result {
    let folder = tempfile::tempdir()?;
    let sql = "SELECT * FROM range(1000000000000); SELECT 1; COPY (SELECT 7 AS a) TO 'a.csv'";
    let mut command = shell(&["--format", "csv", "--quiet", "-c", sql]);
    command.current_dir(&folder);
    let mut child = command
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()?;
    let header = BufReader::new(child.stdout.take().unwrap()).lines().next();
    assert_eq!(header.unwrap()?, "value");
    let output = child.wait_with_output()?;
    assert!(
        output.status.success() && output.stderr.is_empty(),
        "{output:?}"
    );
    assert_eq!(fs::read_to_string(folder.path().join("a.csv"))?, "a\n7\n");
    Ok(())
}

async fn a_radius_join_holds_the_smaller_file() -> Result {
    let folder = tempfile::tempdir()?;
    for (name, rows) in [("big.csv", 400_000), ("small.csv", 2)] {
        let ids: String = (0..rows).map(|id| format!("{id}\n")).collect();
        fs::write(folder.path().join(name), format!("id\n{ids}"))?;
    }
    for sides in [
        "'big.csv' a JOIN 'small.csv' b",
        "'small.csv' a JOIN 'big.csv' b",
    ] {
        let sql =
            format!("SELECT count(*) AS n FROM {sides} ON l2_distance([a.id, 0], [b.id, 0]) < 1.5");
        let mut command = shell(&["-m", "4M", "--format=csv", "-c", &sql]);
        assert_eq!(stdout_of(command.current_dir(&folder))?, "n\n5\n");
    }
    Ok(())
}

async fn memory_limit() -> Result {
    let sql = "SELECT cardinality(array_agg(value)) FROM range(1000000)";
    assert_fails(&mut shell(&["-m", "1M", "-c", sql]), "Resources exhausted")?;
    assert!(stdout_of(&mut shell(&["-m", "1g", "-c", sql]))?.contains("1000000"));
    assert_fails(&mut shell(&["-m", "much"]), "'much' is not a size")?;
    Ok(())
}

async fn environment() -> Result {
    let mut show = shell(&["--format", "csv", "-c", "SHOW cuda.memory_limit"]);
    show.env("DATAFUSION_CUDA_MEMORY_LIMIT", "2K");
    assert_eq!(
        stdout_of(&mut show)?,
        "name,value\ncuda.memory_limit,2048\n"
    );
    let refusal = "DATAFUSION_CUDA_DEVICE cannot be 'tpu': use 'auto', 'gpu' or 'cpu'";
    assert_fails(show.env("DATAFUSION_CUDA_DEVICE", "tpu"), refusal)?;
    Ok(())
}

async fn status_without_a_gpu() -> Result {
    let mut command = shell(&["--format", "tsv", "-c", "SELECT * FROM cuda_status()"]);
    let text = stdout_of(command.env("CUDA_VISIBLE_DEVICES", ""))?;
    for row in [
        "\navailable\tfalse\n",
        "\nreason\t",
        "\nremedy\t",
        "\nlaunches\t0\n",
    ] {
        assert!(text.contains(row), "{text}");
    }
    Ok(())
}

const MEDIAN: &str = "SELECT approx_percentile(value, 0.5) AS v FROM range(1001)";

/// glibc's loader reports every library that the process looks for.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
async fn small_queries_load_no_driver() -> Result {
    for (sql, loads) in [(MEDIAN, false), ("SELECT * FROM cuda_status()", true)] {
        let mut command = shell(&["-c", sql]);
        command
            .env("DATAFUSION_CUDA_DEVICE", "auto")
            .env("LD_DEBUG", "libs");
        let output = command.output()?;
        assert!(output.status.success());
        assert_eq!(
            String::from_utf8(output.stderr)?.contains("libcuda"),
            loads,
            "{sql}"
        );
    }
    Ok(())
}

async fn gpu_is_not_silently_replaced() -> Result {
    let mut command = shell(&["--format", "csv", "-c", MEDIAN]);
    command.env("CUDA_VISIBLE_DEVICES", "");
    assert_fails(
        command.env("DATAFUSION_CUDA_DEVICE", "gpu"),
        "no usable GPU",
    )?;
    assert_eq!(
        stdout_of(command.env("DATAFUSION_CUDA_DEVICE", "auto"))?,
        "v\n500.0\n"
    );
    Ok(())
}

async fn slt_failures() -> Result {
    let folder = tempfile::tempdir()?;
    fs::write(
        folder.path().join("wrong.slt"),
        "onlyif cpu\nquery I\nSELECT 1\n----\n2\n",
    )?;
    fs::write(
        folder.path().join("right.slt"),
        "query I\nSELECT 1\n----\n1\n",
    )?;
    let mut both = shell(&["--slt", "wrong.slt", "right.slt"]);
    let text = assert_fails(both.current_dir(&folder), "1 of 2 files failed")?;
    assert!(
        text.contains("wrong.slt:2") && text.contains("ok      right.slt"),
        "{text}"
    );
    let mut idle = shell(&["--expect-gpu", "--slt", "right.slt"]);
    let text = assert_fails(idle.current_dir(&folder), "1 of 1 files failed")?;
    assert!(text.contains("no kernel was launched"), "{text}");
    Ok(())
}

async fn a_long_expression() -> Result {
    let sql = format!("SELECT {} 0 AS n", "1 + ".repeat(3_000));
    assert_eq!(printed("csv", &sql)?, "n\n3000\n");
    let file = tempfile::NamedTempFile::new()?;
    for deep in [
        "(1) + ".repeat(1_000_000),
        "(".repeat(8) + &("1 + ".repeat(20_000) + "1) + ").repeat(8),
        "CASE WHEN true THEN 1 END + ".repeat(60_000),
        "1, 2 UNION ALL SELECT ".repeat(60_000),
    ] {
        fs::write(&file, format!("SELECT {deep} 0"))?;
        assert_fails(shell(&["-f"]).arg(file.path()), "over 50000 tokens")?;
    }
    fs::write(
        &file,
        format!("SELECT cardinality([{} 0]) AS n", "-1, ".repeat(30_000)),
    )?;
    assert_eq!(
        stdout_of(shell(&["--format=csv", "-f"]).arg(file.path()))?,
        "n\n30001\n"
    );
    Ok(())
}
