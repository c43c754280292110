//! Queries on a GPU that fails: at each call in turn, from some call on, and for good.

use datafusion::arrow::array::AsArray;
use datafusion_cuda_kernels::device::fault::{Call, Fault};
use datafusion_cuda_kernels::device::{Job, Launch, Placement, Program, Source, totals};

use super::{QUERIES, Workload, until_freed};
use crate::suite::{Device, Result, Suite, query};

/// Past this many calls of a kind, a query's are sampled evenly: they are then a loop's.
const EVERY_CALL: usize = 100;

pub fn add(suite: &mut Suite) {
    for call in [Call::Allocation, Call::Pinning, Call::Copy, Call::Launch] {
        let name = format!("faults::each_{call:?}_fails").to_lowercase();
        suite.alone_on_gpu(&name, async move || each_call_fails(call).await);
    }
    suite.alone_on_gpu("faults::a_poisoned_context", a_poisoned_context);
}

async fn each_call_fails(call: Call) -> Result {
    let workload = Workload::new().await?;
    let sessions = [Device::AUTO, Device::GPU].map(|device| (device, workload.session(device)));
    let mut faults = Vec::new();
    for (index, (name, _)) in QUERIES.iter().enumerate() {
        let counting = Fault::arm(call, 0..0);
        workload.run(&sessions[0].1, index).await?;
        let calls = counting.calls();
        drop(counting);
        if calls == 0 && call != Call::Pinning {
            faults.push(format!("{name} used no GPU"));
        }
        let (mut errors, mut runs) = (0, 0);
        for first in (0..calls).step_by(calls.div_ceil(EVERY_CALL).max(1)) {
            // One failure, under each placement in turn, and then failures that last.
            for (side, end) in [(first % 2, first + 1), (0, usize::MAX)] {
                let (device, session) = &sessions[side];
                let fault = Fault::arm(call, first..end);
                let outcome = workload.run(session, index).await;
                until_freed(session).await?;
                drop(fault);
                runs += 1;
                let Err(error) = outcome else { continue };
                errors += 1;
                let message = error.message().unwrap_or_default();
                // Rows that reached the device are lost if no copy can bring them back.
                let may_fail = device.is_gpu() || call == Call::Copy && name.contains("percentile");
                if !may_fail || call == Call::Pinning || !message.contains("an injected fault") {
                    faults.push(format!("{name} on {device}, {first}..{end}: {message}"));
                }
            }
        }
        println!("{name}: {calls} calls; {errors} errors in {runs} runs");
    }
    assert!(faults.is_empty(), "{faults:#?}");
    workload.close().await
}

/// After a kernel of another library has crashed, the driver refuses every call.
async fn a_poisoned_context() -> Result {
    static CRASH: Source = Source {
        name: "test_crash",
        code: r#"extern "C" __global__ void crash() { __trap(); }"#,
        headers: &[],
    };
    let workload = Workload::new().await?;
    let (auto, gpu) = (
        workload.session(Device::AUTO),
        workload.session(Device::GPU),
    );
    let _eager = Fault::arm(Call::Launch, 0..0);
    for index in 0..QUERIES.len() {
        workload.run(&auto, index).await?;
    }
    let stream = Job::on(Placement::Gpu).stream()?;
    let kernel = stream.kernel(&Program::new(&CRASH), "crash")?;
    // SAFETY: the kernel touches no memory.
    #[allow(unsafe_code)]
    unsafe { stream.launch(kernel, Launch::new(1, 1), &[]) }?;
    assert!(stream.synchronize().is_err());

    let mut faults = Vec::new();
    for (index, (name, _)) in QUERIES.iter().enumerate() {
        let before = totals().fallbacks;
        let by_auto = workload.run(&auto, index).await;
        let fell_back = totals().fallbacks > before;
        let by_gpu = workload.run(&gpu, index).await;
        let is_clear = format!("{by_gpu:?}").contains("the CUDA driver reported");
        if by_auto.is_err() || !fell_back || !is_clear {
            faults.push(format!("{name}: {by_auto:?}, {fell_back}, {by_gpu:?}"));
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
    let sql = "SELECT value FROM cuda_status() WHERE name = 'available'";
    let available = query(&auto, sql).await?;
    assert_eq!(available.column(0).as_string::<i32>().value(0), "false");
    Ok(())
}
