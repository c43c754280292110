//! Opens a session as the command line describes it.

use std::fs;
use std::path::{Path, PathBuf};

use datafusion::common::exec_datafusion_err;
use datafusion::error::Result;
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_cuda::script::{parse, plan};

#[derive(clap::Args, Clone)]
pub struct SessionArgs {
    /// Cap the host memory of DataFusion's operators, as in 4G or 512M
    #[arg(short, long, value_name = "SIZE", value_parser = datafusion_cuda::parse_size)]
    memory_limit: Option<usize>,

    /// Run the statements in this file first, printing nothing
    #[arg(short, long, value_name = "FILE")]
    rc: Vec<PathBuf>,

    /// Spread queries over these workers
    #[cfg(feature = "distributed")]
    #[arg(long, value_name = "URL,...", value_delimiter = ',')]
    workers: Vec<String>,
}

impl SessionArgs {
    pub async fn open(&self) -> Result<SessionContext> {
        let config = SessionConfig::from_env()?.with_information_schema(true);
        let context = datafusion_cuda::files::open_session(config, self.memory_limit)?;
        #[cfg(feature = "distributed")]
        if !self.workers.is_empty() {
            datafusion_cuda::distributed::use_workers(&mut context.clone(), &self.workers)?;
        }
        for path in &self.rc {
            for statement in parse(&context, read_script(path)?.as_str())? {
                plan(&context, statement).await?.collect().await?;
            }
        }
        Ok(context)
    }
}

pub fn read_script(path: &Path) -> Result<String> {
    fs::read_to_string(path)
        .map_err(|error| exec_datafusion_err!("cannot read {}: {error}", path.display()))
}
