//! Copies, budgets, cancellation and falling back.

use std::time::Duration;

use datafusion_cuda_kernels::Error;
use datafusion_cuda_kernels::device::{
    Appender, Buffer, Gpu, Job, Launch, Placement, Program, Source, Stream,
};

use crate::Suite;

static ADD: Source = Source {
    name: "test_add",
    code: r#"#include "common.cuh"
        extern "C" __global__ void add(u32* values, u64 len) {
          if (grid_thread() < len) values[grid_thread()] += AMOUNT;
        }"#,
    headers: &[],
};

pub fn add(suite: &mut Suite) {
    suite.compile(vec![Program::new(&ADD).define("AMOUNT", 1)]);
    suite.on_gpu(
        "device::copies_of_any_size_arrive",
        copies_of_any_size_arrive,
    );
    suite.on_gpu("device::pieces_are_appended", pieces_are_appended);
    suite.on_gpu("device::the_budget_holds", the_budget_holds);
    suite.on_cpu("device::a_cancelled_job_stops", a_cancelled_job_stops);
    suite.on_cpu("device::only_auto_falls_back", only_auto_falls_back);
}

fn add_to(stream: &Stream, values: &Buffer<u32>, amount: u32) {
    let program = Program::new(&ADD).define("AMOUNT", amount);
    let kernel = stream.kernel(&program, "add").unwrap();
    let launch = Launch::covering(values.len(), 256);
    // SAFETY: the kernel stays below the length it is given.
    unsafe { stream.launch(kernel, launch, &[values, &(values.len() as u64)]) }.unwrap();
}

fn copies_of_any_size_arrive(job: &Job) {
    let stream = job.stream().unwrap();
    for len in [0, 1, 9_000, 131_072, 131_073, 600_000, 9_000_001] {
        let buffer = stream.upload(&(0..len).collect::<Vec<u32>>()).unwrap();
        add_to(&stream, &buffer, 7);
        assert!(stream.download(&buffer).unwrap().into_iter().eq(7..len + 7));
    }
}

fn pieces_are_appended(job: &Job) {
    let mut appender = Appender::new(job.stream().unwrap().alloc::<u32>(1_000_000).unwrap());
    for first in (0..900_000).step_by(9_000) {
        let fill = |start, slab: &mut [u32]| {
            (slab.iter_mut().zip(first + start as u32..)).for_each(|(to, value)| *to = value);
        };
        appender.append(9_000, fill).unwrap();
    }
    let (mut buffer, stream) = (appender.finish().unwrap(), job.stream().unwrap());
    buffer.move_to(&stream).unwrap();
    add_to(&stream, &buffer, 1);
    assert!(stream.download(&buffer).unwrap().into_iter().eq(1..900_001));
}

fn the_budget_holds(job: &Job) {
    let capped = Job::new(Placement::Gpu, job.budget().with_limit(Some(4_000)));
    let stream = capped.stream().unwrap();
    let held = stream.zeros::<u32>(600).unwrap();
    let refused = stream.alloc::<u32>(600).err().unwrap().to_string();
    assert!(
        refused.contains("cuda.memory_limit leaves 1600"),
        "{refused}"
    );
    drop(held);
    drop(stream.alloc::<u32>(1_000).unwrap());
    let stream = job.stream().unwrap();
    assert!(matches!(
        stream.alloc::<u64>(1 << 50),
        Err(Error::OutOfMemory { .. })
    ));
    add_to(&stream, &stream.zeros(1).unwrap(), 1);
}

fn a_cancelled_job_stops(job: &Job) {
    job.cancel();
    let result = job.run(Duration::ZERO, |_| Ok(()), || Ok(()));
    assert!(matches!(result, Err(Error::Cancelled)));
}

fn only_auto_falls_back(_: &Job) {
    let fail = |_: &Stream| Err(Error::Driver("a fault".into()));
    let run = |job: &Job| job.run(Duration::from_secs(1), fail, || Ok("cpu"));
    let auto = Job::on(Placement::Auto);
    assert_eq!(run(&auto).unwrap(), "cpu");
    assert_eq!(auto.stats().fallbacks, u64::from(Gpu::get().is_ok()));
    assert!(run(&Job::on(Placement::Gpu)).unwrap_err().is_device_fault());
}
