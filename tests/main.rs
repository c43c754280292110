//! All tests of this crate, in one binary. Those that need a GPU are skipped without one.

mod boosting;
#[cfg(feature = "proto")]
mod codec;
mod distance;
#[cfg(feature = "distributed")]
mod distributed;
mod embedding;
mod faults;
mod index;
mod neighbors;
mod percentile;
mod session;
mod shell;
mod sql;
mod suite;
mod tpch;

use suite::Suite;

fn main() {
    let mut suite = Suite::new();
    percentile::add(&mut suite);
    distance::add(&mut suite);
    neighbors::add(&mut suite);
    index::add(&mut suite);
    boosting::add(&mut suite);
    #[cfg(feature = "proto")]
    codec::add(&mut suite);
    faults::add(&mut suite);
    #[cfg(feature = "distributed")]
    distributed::add(&mut suite);
    session::add(&mut suite);
    embedding::add(&mut suite);
    tpch::add(&mut suite);
    shell::add(&mut suite);
    sql::add(&mut suite);
    suite.run();
}
