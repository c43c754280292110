//! The tests of the kernels crate. Those that need a GPU, or NVRTC, are skipped without one.

mod boosting;
mod descent;
mod device;
mod digest;
mod distance;
mod fuzz;
mod graph;
mod index;
mod neighbors;
mod product;
mod suite;
mod walk;

use suite::Suite;

fn main() {
    let mut suite = Suite::new();
    suite.compile(datafusion_cuda_kernels::programs());
    device::add(&mut suite);
    digest::add(&mut suite);
    boosting::add(&mut suite);
    distance::add(&mut suite);
    fuzz::add(&mut suite);
    graph::add(&mut suite);
    descent::add(&mut suite);
    index::add(&mut suite);
    neighbors::add(&mut suite);
    product::add(&mut suite);
    walk::add(&mut suite);
    suite.run();
}
