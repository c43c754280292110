//! The line on a terminal that shows a long statement to be alive.

use std::io::{self, IsTerminal, Write};
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use datafusion::common::human_readable_size;
use datafusion_cuda_kernels::boosting;
use datafusion_cuda_kernels::device::totals;
use parking_lot::Mutex;
use tokio::time::timeout;

/// How long a statement must go without printing before the line appears.
const PATIENCE: Duration = Duration::from_secs(1);
const REFRESH: Duration = Duration::from_millis(100);
const ERASE_LINE: &str = "\r\x1b[K";

/// Shares the terminal between a statement's results and its progress line.
#[derive(Clone)]
pub struct Progress {
    enabled: bool,
    line: Arc<Mutex<Line>>,
}

struct Line {
    visible: bool,
    last_output: Instant,
}

impl Progress {
    pub fn new(wanted: bool) -> Self {
        let line = Line {
            visible: false,
            last_output: Instant::now(),
        };
        Self {
            enabled: wanted && io::stderr().is_terminal(),
            line: Arc::new(Mutex::new(line)),
        }
    }

    /// Keeps the line current until `work` ends or is dropped.
    pub async fn show_during<T>(&self, work: impl Future<Output = T>) -> T {
        if !self.enabled {
            return work.await;
        }
        let _erase = EraseOnDrop(self);
        let (started, before) = (Instant::now(), totals());
        let mut work = pin!(work);
        loop {
            if let Ok(outcome) = timeout(REFRESH, &mut work).await {
                return outcome;
            }
            let mut text = format!("Running for {:.1} s", started.elapsed().as_secs_f64());
            if let Some((done, wanted)) = boosting::progress() {
                text += &format!("; tree {done} of {wanted}");
            }
            let now = totals();
            if now.launches > before.launches {
                let sent = (now.bytes_to_device - before.bytes_to_device) as usize;
                let launches = now.launches - before.launches;
                text += &format!(
                    "; GPU: {} sent, {launches} launches",
                    human_readable_size(sent)
                );
            }
            // The lock is held while results wait for a slow reader, such as a pager.
            if let Some(mut line) = self.line.try_lock() {
                line.draw(&text);
            }
        }
    }

    /// Writes results to standard output, with the line out of their way.
    pub fn print(&self, text: &[u8]) -> io::Result<()> {
        let mut line = self.line.lock();
        line.erase();
        let mut stdout = io::stdout().lock();
        stdout.write_all(text)?;
        stdout.flush()?;
        line.last_output = Instant::now();
        Ok(())
    }
}

// A terminal that refuses the line is no reason to fail the statement.
impl Line {
    fn draw(&mut self, text: &str) {
        if self.last_output.elapsed() >= PATIENCE {
            self.visible = write!(io::stderr(), "{ERASE_LINE}{text}").is_ok();
        }
    }

    fn erase(&mut self) {
        if self.visible {
            self.visible = write!(io::stderr(), "{ERASE_LINE}").is_err();
        }
    }
}

struct EraseOnDrop<'a>(&'a Progress);

impl Drop for EraseOnDrop<'_> {
    fn drop(&mut self) {
        self.0.line.lock().erase();
    }
}
