//! Runs one test body on each device, and proves that the GPU ran.

use datafusion_cuda_kernels::device::{Gpu, Job, Nvrtc, Placement, Program};
use libtest_mimic::{Arguments, Trial};

const CAPABILITIES: [(u32, u32); 3] = [(7, 5), (8, 0), (9, 0)];

pub struct Suite {
    trials: Vec<Trial>,
    has_gpu: bool,
}

impl Suite {
    pub fn new() -> Self {
        Self {
            trials: Vec::new(),
            has_gpu: Gpu::get().is_ok(),
        }
    }

    /// Adds `cpu::name` and `gpu::name`.
    pub fn on_both(&mut self, name: &str, body: fn(&Job)) {
        self.on_cpu(name, body);
        self.on_gpu(name, body);
    }

    pub fn on_cpu(&mut self, name: &str, body: fn(&Job)) {
        self.trials
            .push(Trial::test(format!("cpu::{name}"), move || {
                body(&Job::on(Placement::Cpu));
                Ok(())
            }));
    }

    /// Adds a test that must launch a kernel and free all its device memory.
    pub fn on_gpu(&mut self, name: &str, body: fn(&Job)) {
        let trial = Trial::test(format!("gpu::{name}"), move || {
            let job = Job::on(Placement::Gpu);
            body(&job);
            assert!(job.stats().launches > 0, "no kernel ran");
            assert_eq!(job.budget().used(), 0, "device memory leaked");
            Ok(())
        });
        self.trials.push(trial.with_ignored_flag(!self.has_gpu));
    }

    /// Adds a compilation of each program for each capability. CI may not skip these.
    pub fn compile(&mut self, programs: Vec<Program>) {
        let find = |capability| Nvrtc::find(u32::MAX, capability);
        for capability @ (major, minor) in CAPABILITIES {
            let skip = find(capability).is_err() && std::env::var_os("CI").is_none();
            for (index, program) in programs.iter().cloned().enumerate() {
                let name = format!("compile::sm_{major}{minor}::{}_{index}", program.name());
                let trial = Trial::test(name, move || {
                    assert!(!find(capability)?.compile(&program, capability)?.is_empty());
                    Ok(())
                });
                self.trials.push(trial.with_ignored_flag(skip));
            }
        }
    }

    pub fn run(self) -> ! {
        libtest_mimic::run(&Arguments::from_args(), self.trials).exit()
    }
}
