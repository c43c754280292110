//! TPC-H has nothing for the extension to do, so it must plan and answer as without it.
//!
//! The `tpchgen` crate has the queries and generates the rows.

use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::RecordBatchReader;
use datafusion::arrow::util::pretty::pretty_format_batches;
use datafusion::catalog::MemTable;
use datafusion::physical_plan::{collect, displayable};
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_cuda::script;
use tpchgen::distribution::Distributions;
use tpchgen::generators::*;
use tpchgen::q_and_a::queries;
use tpchgen::text::TextPool;
use tpchgen_arrow::*;

use crate::suite::{Result, Suite};

const SCALE: f64 = 0.02;

/// The values of `:1`, `:2` and so on in each query.
const PARAMETERS: [&str; 22] = [
    "90",
    "15|BRASS|EUROPE",
    "BUILDING|1995-03-15",
    "1993-07-01",
    "ASIA|1994-01-01",
    "1994-01-01|0.06|24",
    "FRANCE|GERMANY",
    "BRAZIL|AMERICA|ECONOMY ANODIZED STEEL",
    "green",
    "1993-10-01",
    "GERMANY|0.001",
    "MAIL|SHIP|1994-01-01",
    "special|requests",
    "1995-09-01",
    "1996-01-01",
    "Brand#45|MEDIUM POLISHED|49|14|23|45|19|3|36|9",
    "Brand#23|MED BOX",
    "280",
    "Brand#12|Brand#23|Brand#34|1|10|20",
    "forest|1994-01-01|CANADA",
    "SAUDI ARABIA",
    "13|31|23|29|30|18|17",
];

pub fn add(suite: &mut Suite) {
    suite.test("tpch::is_unchanged", is_unchanged);
}

async fn is_unchanged() -> Result {
    let config = SessionConfig::new().with_target_partitions(4);
    let [stock, mut extended] = [config.clone(), config].map(SessionContext::new_with_config);
    datafusion_cuda::register(&mut extended)?;
    for (name, rows) in tables() {
        let table = MemTable::try_new(
            rows.schema(),
            vec![rows.collect::<std::result::Result<_, _>>()?],
        )?;
        let table = Arc::new(table);
        stock.register_table(name, table.clone())?;
        extended.register_table(name, table)?;
    }
    for (number, parameters) in (1..).zip(PARAMETERS) {
        let template = queries::query(number).unwrap();
        let mut sql = template.replace(":s", "").replace("day (3)", "day");
        let values: Vec<_> = parameters.split('|').collect();
        for (place, value) in values.iter().enumerate().rev() {
            sql = sql.replace(&format!(":{}", place + 1), value);
        }
        let (wanted, found) = (
            outcome(&stock, &sql).await?,
            outcome(&extended, &sql).await?,
        );
        assert!(
            wanted == found,
            "query {number}:\n{wanted}\nbecame\n{found}"
        );
    }
    Ok(())
}

/// The logical plan, the physical plan and the rows of each statement.
async fn outcome(context: &SessionContext, sql: &str) -> Result<String> {
    let (mut text, mut rows) = (String::new(), 0);
    for statement in script::parse(context, sql)? {
        let frame = script::plan(context, statement).await?;
        let logical = frame.clone().into_optimized_plan()?;
        let physical = frame.create_physical_plan().await?;
        text += &format!("{logical}\n{}", displayable(&*physical).indent(true));
        let batches = collect(physical, context.task_ctx()).await?;
        rows += batches.iter().map(|batch| batch.num_rows()).sum::<usize>();
        text += &pretty_format_batches(&batches)?.to_string();
    }
    assert!(rows > 0, "no rows for {sql}");
    Ok(text)
}

fn tables() -> [(&'static str, Box<dyn RecordBatchReader + Send>); 8] {
    // The standard pool of words for comments has 300 MB.
    static WORDS: LazyLock<TextPool> =
        LazyLock::new(|| TextPool::new(1 << 20, Distributions::static_default()));
    let (spread, words) = (Distributions::static_default(), &*WORDS);
    macro_rules! table {
        ($arrow:ident, $rows:ident $(, $size:expr)*) => {
            Box::new($arrow::new($rows::new_with_distributions_and_text_pool($($size,)* spread, words)))
        };
    }
    let supplies = PartSuppGenerator::new_with_text_pool(SCALE, 1, 1, words);
    [
        ("nation", table!(NationArrow, NationGenerator)),
        ("region", table!(RegionArrow, RegionGenerator)),
        ("part", table!(PartArrow, PartGenerator, SCALE, 1, 1)),
        (
            "supplier",
            table!(SupplierArrow, SupplierGenerator, SCALE, 1, 1),
        ),
        ("partsupp", Box::new(PartSuppArrow::new(supplies))),
        (
            "customer",
            table!(CustomerArrow, CustomerGenerator, SCALE, 1, 1),
        ),
        ("orders", table!(OrderArrow, OrderGenerator, SCALE, 1, 1)),
        (
            "lineitem",
            table!(LineItemArrow, LineItemGenerator, SCALE, 1, 1),
        ),
    ]
}
