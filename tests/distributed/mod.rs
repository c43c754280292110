//! Queries on three worker processes on loopback.

mod answers;
mod failures;
mod index;

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};

use datafusion::arrow::util::display::array_value_to_string;
use datafusion::arrow::util::pretty::pretty_format_batches;
use datafusion::prelude::SessionContext;
use datafusion_cuda::distributed::use_workers;
use tempfile::TempDir;

use crate::suite::{Device, ROOT, Result, Suite, query, stdout_of};

pub fn add(suite: &mut Suite) {
    for folder in matching("sql-tests/*/") {
        let name = folder.file_name().unwrap().display().to_string();
        suite.for_each_device(&format!("workers::slt::{name}"), move |device| {
            slt(device, &name)
        });
    }
    answers::add(suite);
    failures::add(suite);
    index::add(suite);
}

fn matching(pattern: &str) -> Vec<PathBuf> {
    let paths = glob::glob(&format!("{}/{pattern}", glob::Pattern::escape(ROOT)));
    paths.unwrap().map(|path| path.unwrap()).collect()
}

fn slt(device: Device, folder: &str) -> Result {
    let cluster = Cluster::start(device)?;
    let mut shell = device.shell();
    shell
        .env("DATAFUSION_CUDA_DISTRIBUTE", "always")
        .args(["--workers", &cluster.urls().join(",")]);
    stdout_of(
        shell
            .arg("--slt")
            .args(matching(&format!("sql-tests/{folder}/*.slt"))),
    )?;
    // That folder reads no table.
    if folder != "session" {
        cluster.assert_all_worked(device)?;
    }
    Ok(())
}

struct Worker {
    process: Child,
    url: String,
}

impl Worker {
    fn start(device: Device, port: &str) -> Result<Self> {
        let process = device
            .shell()
            .args(["--worker", port])
            .stdout(Stdio::piped())
            .spawn()?;
        let mut worker = Self {
            process,
            url: String::new(),
        };
        let mut line = String::new();
        BufReader::new(worker.process.stdout.take().ok_or("no output")?).read_line(&mut line)?;
        worker.url = line.split(' ').next().unwrap_or_default().to_owned();
        assert!(worker.url.starts_with("http://127.0.0.1:"), "{line}");
        Ok(worker)
    }

    fn kill(&mut self) {
        self.process.kill().ok();
        self.process.wait().ok();
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.kill();
    }
}

struct Cluster(Vec<Worker>);

impl Cluster {
    fn start(device: Device) -> Result<Self> {
        (0..3)
            .map(|_| Worker::start(device, "0"))
            .collect::<Result<_>>()
            .map(Self)
    }

    fn urls(&self) -> Vec<&str> {
        self.0.iter().map(|worker| worker.url.as_str()).collect()
    }

    /// A session for which even the small files of a test are large.
    async fn session(&self, device: Device, files: &Files) -> Result<SessionContext> {
        let mut context = files.session(device).await?;
        use_workers(&mut context, self.urls())?;
        query(
            &context,
            "SET distributed.file_scan_config_bytes_per_partition = 1000",
        )
        .await?;
        Ok(context)
    }

    /// A row of `cuda_status()` on each worker.
    fn counters(&self, name: &str) -> Result<Vec<u64>> {
        let sql = format!("SELECT value FROM cuda_workers() WHERE name = '{name}'");
        let flags = [
            "--workers",
            &self.urls().join(","),
            "--format",
            "csv",
            "-c",
            &sql,
        ];
        let values = stdout_of(Device::CPU.shell().args(flags))?;
        Ok(values
            .lines()
            .skip(1)
            .map(str::parse)
            .collect::<std::result::Result<_, _>>()?)
    }

    fn assert_all_worked(&self, device: Device) -> Result {
        // Asking is a task too.
        let tasks = self.counters("worker_tasks")?;
        assert!(
            tasks.len() == 3 && tasks.iter().all(|&tasks| tasks > 1),
            "tasks: {tasks:?}"
        );
        let launches: u64 = self.counters("launches")?.iter().sum();
        assert_eq!(launches > 0, device.is_gpu(), "{launches} launches");
        Ok(())
    }
}

/// Tables in Parquet files of many row groups.
struct Files(TempDir);

impl Files {
    async fn write(tables: &[(&str, &str)]) -> Result<Self> {
        let (files, context) = (Self(tempfile::tempdir()?), Device::CPU.context());
        for (name, rows) in tables {
            let path = files.path().join(format!("{name}.parquet"));
            let group = (context.sql(rows).await?.count().await? / 12).max(1);
            let copy = format!(
                "COPY ({rows}) TO '{}' OPTIONS (max_row_group_size {group})",
                path.display()
            );
            query(&context, &copy).await?;
        }
        Ok(files)
    }

    fn path(&self) -> &Path {
        self.0.path()
    }

    /// A session that has the tables, and no workers.
    async fn session(&self, device: Device) -> Result<SessionContext> {
        let context = device.context();
        for path in glob::glob(&format!("{}/*.parquet", self.path().display()))? {
            let path = path?;
            let name = path.file_stem().unwrap_or_default().display().to_string();
            context
                .register_parquet(name, path.display().to_string(), Default::default())
                .await?;
        }
        Ok(context)
    }
}

/// The result's lines, sorted unless the query orders them.
async fn lines(context: &SessionContext, sql: &str) -> Result<Vec<String>> {
    let rows = query(context, sql)
        .await
        .map_err(|error| format!("{sql}\n{}", error.message().unwrap_or_default()))?;
    let text = pretty_format_batches(&[rows])?.to_string();
    let mut lines: Vec<_> = text.lines().map(str::to_owned).collect();
    if !sql.ends_with(';') {
        lines.sort();
    }
    Ok(lines)
}

/// The last value of a result: the plan, for `EXPLAIN`.
async fn last_value(context: &SessionContext, sql: &str) -> Result<String> {
    let rows = query(context, sql).await?;
    Ok(array_value_to_string(
        rows.column(rows.num_columns() - 1),
        rows.num_rows() - 1,
    )?)
}
