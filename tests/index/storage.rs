//! Indexes on disk: what they keep, for how long, and who sees it.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::physical_plan::collect;
use datafusion::prelude::{SQLOptions, SessionConfig};
use rand::prelude::*;

use super::{create, files, ids, line, numbers, refusal};
use crate::suite::{Device, ROOT, Result, Suite, query, stdout_of};

pub fn add(suite: &mut Suite) {
    suite.on_each_device("index::changes_follow_a_model", changes_follow_a_model);
    suite.on_each_device("index::small_inserts_are_merged", small_inserts_are_merged);
    suite.on_each_device("index::the_stored_sample_opens", the_stored_sample_opens);
    suite.for_each_device(
        "index::files_pass_between_devices",
        files_pass_between_devices,
    );
    suite.test(
        "index::columns_of_any_type_are_kept",
        columns_of_any_type_are_kept,
    );
    suite.test(
        "index::statements_keep_their_snapshot",
        statements_keep_their_snapshot,
    );
    suite.test(
        "index::stale_changes_are_refused",
        stale_changes_are_refused,
    );
    suite.test(
        "index::old_files_wait_out_the_grace",
        old_files_wait_out_the_grace,
    );
    suite.test(
        "index::a_rebuilt_index_is_noticed",
        a_rebuilt_index_is_noticed,
    );
    suite.test(
        "index::compacting_drops_deleted_text",
        compacting_drops_deleted_text,
    );
    suite.test(
        "index::defaults_cannot_be_stored",
        defaults_cannot_be_stored,
    );
    suite.test(
        "index::other_files_are_never_touched",
        other_files_are_never_touched,
    );
    suite.test(
        "index::limits_of_the_session_hold",
        limits_of_the_session_hold,
    );
}

/// Two sessions take turns at random changes, and both must show what a map of id to position does.
async fn changes_follow_a_model(device: Device) -> Result {
    let (folder, mut rng) = (tempfile::tempdir()?, StdRng::seed_from_u64(7));
    let sessions = [device.context(), device.context()];
    let options = format!(
        "'from' '{}', 'segment_rows' '400', 'grace_seconds' '0'",
        line(0, 900)
    );
    query(&sessions[0], &create(&folder, &options)).await?;
    query(&sessions[1], &create(&folder, "")).await?;
    let (mut model, mut next) = (BTreeMap::from_iter((0..900).map(|id| (id, id))), 900);
    for step in 0..60 {
        let (modulus, rest) = (rng.random_range(2..30), rng.random_range(0..2));
        let (is_chosen, chosen) = (
            |id: i64| id % modulus == rest,
            format!("id % {modulus} = {rest}"),
        );
        let affected = model.keys().filter(|&&id| is_chosen(id)).count();
        let (sql, count) = match rng.random_range(0..10) {
            0..4 => {
                let first = next;
                next += 1 << rng.random_range(0..9);
                model.extend((first..next).map(|id| (id, id)));
                (
                    format!("INSERT INTO ix {}", line(first, next)),
                    (next - first) as usize,
                )
            }
            4..7 => {
                model.retain(|&id, _| !is_chosen(id));
                (format!("DELETE FROM ix WHERE {chosen}"), affected)
            }
            7..9 => {
                let moved = model.iter_mut().filter(|(id, _)| is_chosen(**id));
                moved.for_each(|(_, x)| *x /= 2);
                (
                    format!("UPDATE ix SET v = [floor(v[1] / 2), 0] WHERE {chosen}"),
                    affected,
                )
            }
            _ => (
                "INSERT OVERWRITE ix SELECT * FROM ix".to_owned(),
                model.len(),
            ),
        };
        assert_eq!(
            numbers(sessions.choose(&mut rng).unwrap(), &sql).await?,
            [count as i64],
            "{sql}"
        );
        if step % 10 == 9 {
            query(&sessions[1], &create(&folder, "")).await?;
        }

        let (x, reader) = (
            rng.random_range(0..next),
            sessions.choose(&mut rng).unwrap(),
        );
        assert_eq!(
            numbers(reader, "SELECT id FROM ix ORDER BY id").await?,
            Vec::from_iter(model.keys().copied())
        );
        let mut nearest = Vec::from_iter(model.keys().copied().filter(|id| id % 3 > 0));
        nearest.sort_by_key(|id| (model[id] - x).abs());
        nearest.truncate(25);
        let search = format!(
            "SELECT id FROM ann_search((SELECT * FROM ix WHERE id % 3 > 0), v, [{x}, 0], k => 25, id => id, recall => 1)"
        );
        assert_eq!(numbers(reader, &search).await?, nearest, "after {sql}");
    }
    Ok(())
}

async fn small_inserts_are_merged(device: Device) -> Result {
    let folders = [tempfile::tempdir()?, tempfile::tempdir()?];
    let (once, often) = (device.context(), device.context());
    query(
        &once,
        &create(&folders[0], &format!("'from' '{}'", line(0, 5000))),
    )
    .await?;
    query(
        &often,
        &create(
            &folders[1],
            &format!("'from' '{}', 'grace_seconds' '0'", line(0, 0)),
        ),
    )
    .await?;
    for first in (0..5000).step_by(50) {
        query(
            &often,
            &format!("INSERT INTO ix {}", line(first, first + 50)),
        )
        .await?;
        assert!(numbers(&often, "SELECT segments FROM vector_indexes()").await?[0] <= 4);
    }
    assert_eq!(ids(&often).await?, ids(&once).await?);
    query(&often, "INSERT OVERWRITE ix SELECT * FROM ix").await?;
    assert_eq!(ids(&often).await?, ids(&once).await?);
    let size = |folder: &Path| {
        files(&folder.join("data"))
            .iter()
            .map(|file| file.metadata().unwrap().len())
            .sum::<u64>()
    };
    let [once, often] = folders.each_ref().map(|folder| size(folder.path()));
    assert!(often < once + once / 10, "{often} bytes against {once}");
    assert!(files(&folders[1].path().join("manifests")).len() <= 16);
    Ok(())
}

/// Written by format version 1: the line up to 2,000, less the multiples of 10, and then ten rows more.
async fn the_stored_sample_opens(device: Device) -> Result {
    let (sample, folder) = (
        Path::new(ROOT).join("tests/index/sample-v1"),
        tempfile::tempdir()?,
    );
    for file in files(&sample) {
        let copy = folder.path().join(file.strip_prefix(&sample)?);
        fs::create_dir_all(copy.parent().unwrap())?;
        fs::copy(file, copy)?;
    }
    let context = device.context();
    query(&context, &create(&folder, "")).await?;
    let mut expected = Vec::from_iter((0..2010).filter(|id| id % 10 > 0 || *id >= 2000));
    assert_eq!(ids(&context).await?, expected);
    for algorithm in ["ivf", "cagra"] {
        let search = format!(
            "SELECT id FROM ann_search(ix, v, [700.25, 0], k => 2, algorithm => '{algorithm}')"
        );
        assert_eq!(numbers(&context, &search).await?, [701, 699]);
    }
    query(&context, &format!("INSERT INTO ix {}", line(2010, 2011))).await?;
    expected.push(2010);
    assert_eq!(ids(&context).await?, expected);
    Ok(())
}

fn files_pass_between_devices(device: Device) -> Result {
    let search = "SELECT id FROM ann_search(ix, v, [1234, 0], k => 1, algorithm => 'ivf')";
    for (builder, reader) in [(device, Device::CPU), (Device::CPU, device)] {
        let folder = tempfile::tempdir()?;
        let build = create(
            &folder,
            &format!("'from' '{}', 'algorithm' 'ivf'", line(0, 20_000)),
        );
        stdout_of(builder.shell().args(["-c", &build]))?;
        let sql = format!("{}; {search}", create(&folder, ""));
        assert_eq!(
            stdout_of(reader.shell().args(["--format", "csv", "-c", &sql]))?,
            "id\n1234\n"
        );
    }
    Ok(())
}

async fn columns_of_any_type_are_kept() -> Result {
    let (folder, context) = (tempfile::tempdir()?, Device::CPU.context());
    let rows = |first: i64, end: i64| {
        format!(
            "SELECT value AS \"Id\", arrow_cast([value, nullif(value, 3)], 'FixedSizeList(2, Float16)') AS v,
             arrow_cast(repeat('text ' || value, (value % 4)::INT), 'Utf8View') AS body,
             arrow_cast('kind ' || (value / 7), 'Dictionary(Int16, Utf8)') AS kind,
             {{day: to_timestamp(value), tags: [value::TEXT]}} AS nested, nullif(value % 2 = 0, true) AS odd,
             (value / 100.0)::DECIMAL(38, 9) AS price FROM range({first}, {end})"
        )
    };
    query(
        &context,
        &format!("CREATE VIEW first AS {}", rows(0, 20_000)),
    )
    .await?;
    query(&context, &create(&folder, "'from' 'first'")).await?;
    for first in [20_000, 20_010] {
        query(
            &context,
            &format!("INSERT INTO ix {}", rows(first, first + 10)),
        )
        .await?;
    }
    query(&context, "DELETE FROM ix WHERE \"Id\" % 9 = 0").await?;
    drop(context);

    let context = Device::CPU.context();
    query(&context, &create(&folder, "")).await?;
    let expected = format!(
        "SELECT * FROM ({}) WHERE \"Id\" % 9 > 0 ORDER BY 1",
        rows(0, 20_020)
    );
    assert_eq!(
        query(&context, "SELECT * FROM ix ORDER BY 1")
            .await?
            .columns(),
        query(&context, &expected).await?.columns()
    );
    let found = "SELECT * EXCEPT (rank, distance) FROM ann_search(ix, v, [3, 3], k => 2, recall => 1) ORDER BY 1";
    let expected = query(
        &context,
        "SELECT * FROM ix WHERE \"Id\" IN (2, 4) ORDER BY 1",
    )
    .await?;
    assert_eq!(query(&context, found).await?.columns(), expected.columns());
    Ok(())
}

async fn statements_keep_their_snapshot() -> Result {
    let (folder, context) = (tempfile::tempdir()?, Device::CPU.context());
    query(
        &context,
        &create(
            &folder,
            &format!("'from' '{}', 'grace_seconds' '0'", line(0, 100)),
        ),
    )
    .await?;
    let sql = "SELECT id FROM ann_search(ix, v, [0, 0], k => 1000) UNION ALL SELECT id FROM ix";
    let plan = context.sql(sql).await?.create_physical_plan().await?;
    query(&context, &format!("INSERT OVERWRITE ix {}", line(0, 3))).await?;
    let batches = collect(plan, context.task_ctx()).await?;
    assert_eq!(
        batches.iter().map(|batch| batch.num_rows()).sum::<usize>(),
        200
    );
    assert_eq!(numbers(&context, sql).await?.len(), 6);

    // While a writer keeps adding rows, no statement sees two versions.
    let writer = context.clone();
    let writer = tokio::spawn(async move {
        for id in 3..60 {
            query(&writer, &format!("INSERT INTO ix {}", line(id, id + 1)))
                .await
                .unwrap();
        }
    });
    while !writer.is_finished() {
        let sql =
            "SELECT (SELECT count(*) FROM ix) - count(*) FROM ann_search(ix, v, [0, 0], k => 1000)";
        assert_eq!(numbers(&context, sql).await?, [0]);
    }
    Ok(writer.await?)
}

async fn stale_changes_are_refused() -> Result {
    let folder = tempfile::tempdir()?;
    let (slow, quick) = (Device::CPU.context(), Device::CPU.context());
    query(
        &slow,
        &create(&folder, &format!("'from' '{}'", line(0, 1000))),
    )
    .await?;
    query(&quick, &create(&folder, "")).await?;
    let (insert, compact) = (
        format!("INSERT INTO ix {}", line(1000, 1001)),
        "INSERT OVERWRITE ix SELECT * FROM ix",
    );
    for (first, second, succeeds) in [
        (compact, &*insert, false),
        ("DELETE FROM ix WHERE id = 1", compact, false),
        (
            "UPDATE ix SET v = v WHERE id = 2",
            "DELETE FROM ix WHERE id = 2",
            false,
        ),
        (
            "DELETE FROM ix WHERE id IN (3, 4)",
            "DELETE FROM ix WHERE id = 4",
            true,
        ),
        (&insert.replace("1000, 1001", "1001, 1002"), compact, true),
    ] {
        let plan = slow.sql(first).await?.create_physical_plan().await?;
        query(&quick, second).await?;
        match collect(plan, slow.task_ctx()).await {
            Ok(_) => assert!(succeeds, "{first}"),
            Err(error) => assert!(
                !succeeds && error.to_string().contains("another writer"),
                "{first}: {error}"
            ),
        }
    }
    assert_eq!(ids(&quick).await?, Vec::from_iter((0..2).chain(5..1002)));

    // An index that is built in the place of another is not written to by the old one's tables.
    fs::remove_dir_all(&folder)?;
    query(
        &quick,
        &create(&folder, &format!("'from' '{}'", line(0, 3))),
    )
    .await?;
    assert!(refusal(&slow, &insert).await.contains("replaced"));
    assert_eq!(ids(&quick).await?, [0, 1, 2]);
    Ok(())
}

/// Both indexes are at version 1.
async fn a_rebuilt_index_is_noticed() -> Result {
    let (folder, [old, new]) = (
        tempfile::tempdir()?,
        [(); 2].map(|()| Device::CPU.context()),
    );
    query(&new, &create(&folder, &format!("'from' '{}'", line(0, 2)))).await?;
    query(&old, &create(&folder, "")).await?;
    assert_eq!(ids(&old).await?, [0, 1]);
    fs::remove_dir_all(&folder)?;
    query(&new, &create(&folder, &format!("'from' '{}'", line(5, 7)))).await?;
    assert!(
        refusal(&old, "SELECT id FROM ix")
            .await
            .contains("replaced")
    );
    Ok(())
}

async fn compacting_drops_deleted_text() -> Result {
    let (folder, context) = (tempfile::tempdir()?, Device::CPU.context());
    let texts = "SELECT *, arrow_cast('the secret of ' || id || '.', 'Utf8View') AS text";
    let nested =
        "SELECT id, v, {a: [text]} AS nested, arrow_cast(text, 'Dictionary(Int32, Utf8)') AS coded";
    for sql in [
        format!(
            "CREATE TABLE t AS {nested} FROM ({texts} FROM ({}))",
            line(0, 50)
        ),
        create(&folder, "'from' 't', 'grace_seconds' '0'"),
        "DELETE FROM ix WHERE id <> 7".into(),
        "INSERT OVERWRITE ix SELECT * FROM ix".into(),
        create(&folder, ""),
    ] {
        query(&context, &sql).await?;
    }
    let same = "SELECT id FROM ix WHERE nested['a'][1] = 'the secret of 7.' AND coded = 'the secret of 7.'";
    assert_eq!(numbers(&context, same).await?, [7]);
    for file in files(folder.path()) {
        assert!(!String::from_utf8_lossy(&fs::read(file)?).contains("the secret of 8."));
    }
    Ok(())
}

async fn defaults_cannot_be_stored() -> Result {
    let folder = tempfile::tempdir()?;
    let sql = create(&folder, "").replace(" ix ", " ix (lang VARCHAR DEFAULT 'en', v FLOAT[2]) ");
    assert!(
        refusal(&Device::CPU.context(), &sql)
            .await
            .contains("cannot store a DEFAULT")
    );
    Ok(())
}

async fn old_files_wait_out_the_grace() -> Result {
    let (folder, context) = (tempfile::tempdir()?, Device::CPU.context());
    query(
        &context,
        &create(&folder, &format!("'from' '{}'", line(0, 100))),
    )
    .await?;
    let first = files(folder.path());
    query(&context, &format!("INSERT OVERWRITE ix {}", line(0, 3))).await?;
    query(&context, "DROP TABLE ix").await?;
    query(&context, &create(&folder, "")).await?;
    assert!(first.iter().all(|file| file.exists()));

    let earlier = std::time::SystemTime::now() - std::time::Duration::from_secs(601);
    for file in files(folder.path()) {
        fs::File::options()
            .write(true)
            .open(file)?
            .set_modified(earlier)?;
    }
    query(&context, &create(&folder, "")).await?;
    assert!(!first.iter().all(|file| file.exists()));
    let on_disk: u64 = files(&folder.path().join("data"))
        .iter()
        .map(|file| file.metadata().unwrap().len())
        .sum();
    assert_eq!(
        numbers(&context, "SELECT stored_bytes FROM vector_indexes()").await?,
        [on_disk as i64]
    );
    assert_eq!(ids(&context).await?, [0, 1, 2]);
    Ok(())
}

async fn other_files_are_never_touched() -> Result {
    let (folder, context) = (tempfile::tempdir()?, Device::CPU.context());
    let build = create(
        &folder,
        &format!("'from' '{}', 'grace_seconds' '0'", line(0, 3)),
    );
    assert!(
        refusal(&context, &create(&folder, ""))
            .await
            .contains("there is no index in")
    );
    let notes = folder.path().join("data/notes.arrows");
    fs::create_dir(folder.path().join("data"))?;
    fs::write(&notes, "mine")?;
    assert!(
        refusal(&context, &build)
            .await
            .contains("holds other files, such as")
    );
    fs::remove_file(&notes)?;
    query(&context, &build).await?;
    assert!(
        refusal(&context, &build)
            .await
            .contains("there is already an index in")
    );

    fs::write(&notes, "mine")?;
    query(&context, &create(&folder, "")).await?;
    query(&context, "INSERT OVERWRITE ix SELECT * FROM ix").await?;
    assert_eq!(fs::read_to_string(&notes)?, "mine");
    Ok(())
}

async fn limits_of_the_session_hold() -> Result {
    let folder = tempfile::tempdir()?;
    let context = Device::CPU.context_with(
        SessionConfig::new(),
        RuntimeEnvBuilder::new().with_memory_limit(1 << 20, 1.0),
    );
    let too_large = create(&folder, &format!("'from' '{}'", line(0, 200_000)));
    assert!(
        refusal(&context, &too_large)
            .await
            .contains("Resources exhausted")
    );
    assert!(files(folder.path()).is_empty());
    query(
        &context,
        &create(&folder, &format!("'from' '{}'", line(0, 3))),
    )
    .await?;
    assert_eq!(context.runtime_env().memory_pool.reserved(), 0);
    let read_only = SQLOptions::new().with_allow_dml(false);
    assert!(
        context
            .sql_with_options("DELETE FROM ix", read_only)
            .await
            .is_err()
    );
    assert_eq!(numbers(&context, "SELECT count(*) FROM ix").await?, [3]);
    Ok(())
}
