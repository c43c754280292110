//! Every feature while the GPU fails, and under load.

mod failing;
mod stress;

use std::sync::Arc;
use std::time::{Duration, Instant};

use datafusion::arrow::array::{AsArray, RecordBatch};
use datafusion::arrow::datatypes::Int64Type;
use datafusion::catalog::CatalogProviderList;
use datafusion::execution::SessionStateBuilder;
use datafusion::prelude::SessionContext;
use datafusion_cuda_kernels::device::Gpu;

use crate::suite::{Device, Result, Suite, query};

pub fn add(suite: &mut Suite) {
    failing::add(suite);
    stress::add(suite);
}

const TABLES: [&str; 6] = [
    "CREATE TABLE numbers AS SELECT value % 300 AS g, CAST(value * 7919 % 401 AS DOUBLE) AS x FROM range(60000)",
    "CREATE TABLE digests AS SELECT g, tdigest(x) AS d FROM numbers GROUP BY g",
    "CREATE TABLE points AS SELECT value AS id, [sin(value), cos(value * 0.37)] AS place, \
     to_vector(array_concat(array_repeat(sin(value % 40), 30), [sin(value), cos(value * 0.37), sin(value * 1.3)])) AS v \
     FROM range(3000)",
    "CREATE TABLE few AS SELECT * FROM points WHERE id % 30 = 0",
    "CREATE EXTERNAL TABLE ix STORED AS VECTOR_INDEX LOCATION 'memory://ix' \
     OPTIONS ('from' 'points', 'vector' 'v', 'algorithm' 'ivf')",
    "CREATE TABLE model AS SELECT gbdt_train(x, [g, x % 7], {num_iterations: 2}) AS m FROM numbers",
];

/// A query of each feature. Its answer is the same on either device, which other tests check
/// against oracles.
const QUERIES: [(&str, &str); 20] = [
    (
        "percentile",
        "SELECT approx_percentile(x, [0.1, 0.99]) FROM numbers",
    ),
    (
        "grouped_percentile",
        "SELECT g, approx_percentile(x, 0.3) FROM numbers GROUP BY g ORDER BY g",
    ),
    (
        "percentile_udaf",
        "SELECT g % 3 AS h, approx_percentile(x, 0.3) FROM numbers GROUP BY ROLLUP (g % 3) ORDER BY h",
    ),
    (
        "digest_merge",
        "SELECT tdigest_percentile(tdigest_merge(d), 0.4) FROM digests",
    ),
    (
        "distance",
        "SELECT round(sum(canberra_distance(v, array_reverse(v))), 4) FROM points",
    ),
    (
        "matrix",
        "SELECT round(sum(distances[id + 2] + distances[3000])) FROM pairwise_distances(few, v, points, v, id)",
    ),
    (
        "join",
        "SELECT sum(match_id * rank) FROM knn_join(few, v, points, v, k => 7, id => id)",
    ),
    (
        "tiled_join",
        "SELECT sum(match_id * rank) FROM knn_join(few, v, points, v, metric => 'l1', id => id)",
    ),
    (
        "graph",
        "SELECT sum(dst * rank) FROM knn_graph(points, v, id, k => 4)",
    ),
    (
        "tree_graph",
        "SELECT sum(dst * rank) FROM knn_graph(points, place, id, k => 4)",
    ),
    (
        "scanned_graph",
        "SELECT count(DISTINCT src * 3000 + dst), avg(distance) < 1 \
         FROM knn_graph(points, v, id, k => 4, algorithm => 'ivf')",
    ),
    (
        "descent_graph",
        "SELECT count(DISTINCT src * 3000 + dst), avg(distance) < 1 \
         FROM knn_graph(points, v, id, k => 4, algorithm => 'nn_descent')",
    ),
    (
        "scanned_join",
        "SELECT count(DISTINCT query_id * 3000 + match_id), avg(distance) < 1 \
         FROM knn_join(few, v, points, v, k => 4, algorithm => 'ivf')",
    ),
    (
        "walked_join",
        "SELECT count(DISTINCT query_id * 3000 + match_id), avg(distance) < 1 \
         FROM knn_join(few, v, points, v, k => 4, algorithm => 'cagra')",
    ),
    (
        "exact_index",
        "SELECT sum(match_id * rank) FROM knn_join(few, v, ix, v, k => 7)",
    ),
    (
        "filtered_index",
        "SELECT count(DISTINCT query_id * 3000 + match_id), max(match_id % 3) \
         FROM knn_join(few, v, (SELECT * FROM ix WHERE id % 3 = 0), v, algorithm => 'ivf')",
    ),
    (
        "one_search",
        "SELECT count(DISTINCT id), min(distance) \
         FROM ann_search(ix, v, (SELECT v FROM few WHERE id = 60), algorithm => 'ivf')",
    ),
    (
        "duplicates",
        "SELECT sum(cluster_id) FROM near_duplicates(points, v, id, radius => 0.2)",
    ),
    (
        "training",
        "SELECT gbdt_train(x, [g, x % 7], {num_iterations: 2, max_depth: 2}) FROM numbers",
    ),
    (
        "predicting",
        "SELECT round(sum(gbdt_predict((SELECT m FROM model), [g, x % 7])), 2) FROM numbers",
    ),
];

/// The tables, and the CPU's answer to each query.
struct Workload {
    catalogs: Arc<dyn CatalogProviderList>,
    answers: Vec<RecordBatch>,
}

impl Workload {
    async fn new() -> Result<Self> {
        let context = Device::CPU.context();
        for table in TABLES {
            query(&context, table).await?;
        }
        let mut answers = Vec::new();
        for (_, sql) in QUERIES {
            answers.push(query(&context, sql).await?);
        }
        let catalogs = Arc::clone(context.state().catalog_list());
        Ok(Self { catalogs, answers })
    }

    /// A session with memory accounts of its own.
    fn session(&self, device: Device) -> SessionContext {
        SessionStateBuilder::new_from_existing(device.context().state())
            .with_catalog_list(Arc::clone(&self.catalogs))
            .build()
            .into()
    }

    /// Runs a query. A wrong answer is a panic, and an error is passed on.
    async fn run(&self, session: &SessionContext, index: usize) -> Result {
        let (name, sql) = QUERIES[index];
        let answer = query(session, sql).await?;
        assert_eq!(answer.columns(), self.answers[index].columns(), "{name}");
        Ok(())
    }

    /// Drops the index. Nothing in the process may then hold device memory.
    async fn close(&self) -> Result {
        query(&self.session(Device::CPU), "DROP TABLE ix").await?;
        tokio::time::sleep(Duration::from_millis(200)).await;
        assert_eq!(Gpu::get()?.budget().used(), 0, "device memory leaked");
        Ok(())
    }
}

/// Waits until a session holds no host or device memory, but for the index that stays resident.
async fn until_freed(session: &SessionContext) -> Result {
    let sql = "SELECT CAST(value AS BIGINT), (SELECT CAST(gpu_bytes AS BIGINT) FROM vector_indexes()) \
               FROM cuda_status() WHERE name = 'session_memory_used'";
    let start = Instant::now();
    loop {
        let status = query(session, sql).await?;
        let [on_device, resident] =
            [0, 1].map(|at| status.column(at).as_primitive::<Int64Type>().value(0));
        let on_host = session.runtime_env().memory_pool.reserved();
        if on_device <= resident && on_host == 0 {
            return Ok(());
        } else if start.elapsed() > Duration::from_secs(30) {
            return Err(
                format!("leaked: {on_device} bytes on the device (the index has {resident}), {on_host} on the host").into(),
            );
        }
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
}
