//! Spreads a neighbour join, by sending the smaller side to every task.
//!
//! Where each task has a shard of the base, it finds k matches for every query. The matches are then
//! shuffled by query, and the best k of each are kept.

use std::sync::Arc;

use datafusion::common::internal_datafusion_err;
use datafusion::error::Result;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::{LexOrdering, PhysicalExpr, PhysicalSortExpr};
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use datafusion::physical_plan::{ExecutionPlan, Partitioning};
use datafusion_distributed::DesiredTaskCountEventResponse as TaskCount;

use super::Plan;
use super::number::NumberExec;
use super::placement::Cluster;
use super::rank::{RankExec, Ranking};
use super::shape::{broadcast, is_broadcast, with_children};
use crate::neighbors::exec::KnnJoinExec;

/// Gives `None` for another operator, or for a join that is to stay in one task.
pub(super) fn spread(plan: &Plan, cluster: &Cluster) -> Result<Option<Plan>> {
    let Some(join) = plan.downcast_ref::<KnnJoinExec>() else {
        return Ok(None);
    };
    let (queries, base) = match plan.children()[..] {
        [_] if join.searches_stored_index() => return on_shards(join, cluster).map(Some),
        [queries, base] => (queries, base),
        _ => return Ok(None),
    };
    let is_plain_gather = queries.is::<CoalescePartitionsExec>() && queries.fetch().is_none();
    let queries = if is_plain_gather {
        queries.children()[0]
    } else {
        queries
    };
    let [query_bytes, base_bytes] = [queries, base].map(|side| cluster.divisible_bytes(side));
    if cluster.search_tasks(query_bytes.max(base_bytes)) == 1 {
        Ok(None)
    } else if base_bytes >= query_bytes {
        on_shards(join, cluster).map(Some)
    } else {
        // Unlike `CoalescePartitionsExec`, this joins only the partitions of its own task.
        let own = RepartitionExec::try_new(Arc::clone(queries), Partitioning::RoundRobinBatch(1))?;
        with_children(
            Arc::clone(plan),
            vec![Arc::new(own), broadcast(Arc::clone(base))],
        )
        .map(Some)
    }
}

pub(super) fn task_count(plan: &Plan, cluster: &Cluster) -> Option<TaskCount> {
    plan.downcast_ref::<KnnJoinExec>()?;
    Some(match plan.children()[..] {
        [queries] if is_broadcast(queries) => TaskCount::desired(cluster.workers),
        [sent, divided] | [divided, sent] if is_broadcast(sent) => {
            TaskCount::desired(cluster.search_tasks(cluster.divisible_bytes(divided)))
        }
        _ => TaskCount::maximum(1),
    })
}

fn on_shards(join: &KnnJoinExec, cluster: &Cluster) -> Result<Plan> {
    let query_column = join.query_columns();
    let mut queries = Arc::clone(join.children()[0]);
    if queries.properties().partitioning.partition_count() > 1 {
        queries = Arc::new(CoalescePartitionsExec::new(queries));
    }
    let queries = NumberExec::new(queries, query_column);
    let shard = join.shard(broadcast(Arc::new(queries)))?;
    // Matches that tie on all else keep the order of their shards, and their order within one.
    let arrival = shard.plan.schema().fields().len();
    let matches: Plan = Arc::new(NumberExec::new(shard.plan, arrival));

    let schema = matches.schema();
    let column =
        |index| Arc::new(Column::new(schema.field(index).name(), index)) as Arc<dyn PhysicalExpr>;
    let by_query = |then: Vec<PhysicalSortExpr>, last: usize| {
        let [query, last] =
            [query_column, last].map(|index| PhysicalSortExpr::new_default(column(index)));
        LexOrdering::new([query].into_iter().chain(then).chain([last]))
            .ok_or_else(|| internal_datafusion_err!("a merge has no order"))
    };
    let shuffled = RepartitionExec::try_new(
        matches,
        Partitioning::Hash(vec![column(query_column)], cluster.partitions),
    )?;
    let sorted = SortExec::new(by_query(shard.best_first, arrival)?, Arc::new(shuffled));
    let ranking = Ranking {
        k: shard.k,
        query_column,
        rank_column: shard.rank_column,
    };
    let ranked = RankExec::new(Arc::new(sorted.with_preserve_partitioning(true)), ranking);
    let merged =
        SortPreservingMergeExec::new(by_query(Vec::new(), shard.rank_column)?, Arc::new(ranked));
    let named = |index: usize| (column(index), schema.field(index).name().clone());
    Ok(Arc::new(ProjectionExec::try_new(
        shard.result_columns.into_iter().map(named),
        Arc::new(merged),
    )?))
}
