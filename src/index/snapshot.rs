//! One version of an index, which never changes.

use std::fmt;
use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::{AsArray, BooleanArray, BooleanBufferBuilder, RecordBatch};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::internal_err;
use datafusion::error::Result;
#[cfg(feature = "proto")]
use datafusion::execution::runtime_env::RuntimeEnv;
use futures::future::try_join_all;
use tokio::sync::OnceCell;

use super::definition::Definition;
use super::part::Part;
use super::selection::Selections;
use super::storage::manifest::{Manifest, StoredSegment};
use super::storage::{Commit, Storage};
use crate::table::Table;

static LIVE: LazyLock<SchemaRef> = LazyLock::new(|| {
    Arc::new(Schema::new(vec![Field::new(
        "live",
        DataType::Boolean,
        false,
    )]))
});

pub(crate) struct Snapshot {
    pub definition: Arc<Definition>,
    pub version: u64,
    /// Absent for an index in memory.
    pub manifest: Option<Manifest>,
    contents: OnceCell<Arc<Contents>>,
}

/// A snapshot as plain data, from which another process can read it.
#[cfg(feature = "proto")]
#[derive(Debug, Clone, PartialEq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Address {
    pub location: String,
    /// Without some of its segments, this is the address of the others.
    pub manifest: Manifest,
}

/// The rows of a snapshot, in memory.
pub(crate) struct Contents {
    pub members: Vec<Member>,
    /// The rows of all the members, deleted ones too, numbered as a search numbers them.
    pub table: Table,
    pub(super) selections: Selections,
}

/// A part as one snapshot has it.
#[derive(Clone)]
pub(crate) struct Member {
    pub part: Arc<Part>,
    /// Which rows are not deleted, unless none is. Its offset is 0.
    pub live: Option<BooleanBuffer>,
    pub live_rows: usize,
    /// The files, once the part has any. They may be from before the last delete.
    pub stored: Option<StoredSegment>,
}

impl Snapshot {
    pub(super) fn new(
        definition: Arc<Definition>,
        version: u64,
        manifest: Option<Manifest>,
        members: Vec<Member>,
    ) -> Self {
        Self {
            definition,
            version,
            manifest,
            contents: Arc::new(Contents::new(members)).into(),
        }
    }

    /// A snapshot whose segments are read when they are first needed.
    pub(super) fn unread(definition: Arc<Definition>, manifest: Manifest) -> Self {
        Self {
            definition,
            version: manifest.version,
            manifest: Some(manifest),
            contents: OnceCell::new(),
        }
    }

    /// The snapshot at an address, whose rows have this schema. Nothing is read yet.
    #[cfg(feature = "proto")]
    pub fn at(runtime: &RuntimeEnv, address: Address, schema: SchemaRef) -> Result<Self> {
        let storage = Storage::new(runtime, &address.location)?;
        let definition = Definition::new(
            address.location,
            address.manifest.properties.clone(),
            schema,
        )?;
        Ok(Self::unread(
            Arc::new(definition.stored_in(Some(storage))),
            address.manifest,
        ))
    }

    /// An index in memory has none.
    #[cfg(feature = "proto")]
    pub fn address(&self) -> Option<Address> {
        Some(Address {
            location: self.definition.location.clone(),
            manifest: self.manifest.clone()?,
        })
    }

    /// The rows of each segment that are not deleted.
    pub fn segment_rows(&self) -> Vec<usize> {
        match (&self.manifest, self.loaded()) {
            (Some(manifest), _) => (manifest.segments.iter())
                .map(|segment| segment.live_rows as usize)
                .collect(),
            (None, contents) => (contents.iter().flat_map(|contents| &contents.members))
                .map(|member| member.live_rows)
                .collect(),
        }
    }

    pub fn loaded(&self) -> Option<&Arc<Contents>> {
        self.contents.get()
    }

    /// Reads and checks whichever segments the process does not hold yet.
    pub async fn contents(&self) -> Result<&Arc<Contents>> {
        self.contents_after(None).await
    }

    /// As [`Self::contents`], with no request for what an earlier snapshot has.
    pub(super) async fn contents_after(
        &self,
        earlier: Option<&Contents>,
    ) -> Result<&Arc<Contents>> {
        let read = || async {
            let Some((manifest, storage)) =
                self.manifest.as_ref().zip(self.definition.storage.as_ref())
            else {
                return internal_err!("a snapshot has neither rows nor files");
            };
            let known = earlier.map_or(&[][..], |earlier| &earlier.members);
            let member = |stored| self.member(storage, stored, known);
            let members =
                try_join_all(manifest.segments.iter().map(member).collect::<Vec<_>>()).await?;
            Ok(Arc::new(Contents::new(members)))
        };
        self.contents.get_or_try_init(read).await
    }

    async fn member(
        &self,
        storage: &Storage,
        stored: &StoredSegment,
        known: &[Member],
    ) -> Result<Member> {
        let has_files = |member: &&Member| {
            member
                .stored
                .as_ref()
                .is_some_and(|own| own.files == stored.files)
        };
        let part = match known.iter().find(has_files) {
            Some(member) if member.stored.as_ref() == Some(stored) => return Ok(member.clone()),
            Some(member) => Arc::clone(&member.part),
            None => Part::open(&self.definition, storage, &stored.files).await?,
        };
        let mut live = None;
        if let Some(file) = &stored.live {
            let mut bits = BooleanBufferBuilder::new(0);
            for batch in storage.read_all(std::slice::from_ref(file), &LIVE).await? {
                bits.append_buffer(batch.column(0).as_boolean().values());
            }
            if bits.len() != part.len() {
                return Err(storage.damaged(file, "it is for another number of rows"));
            }
            live = Some(bits.finish());
        }
        let member = Member::new(part, live);
        if member.live_rows != stored.live_rows as usize {
            return Err(
                storage.damaged_manifest(self.version, "it miscounts the rows of a segment")
            );
        }
        Ok(Member {
            stored: Some(stored.clone()),
            ..member
        })
    }
}

impl fmt::Debug for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} at version {}",
            self.definition.location, self.version
        )
    }
}

impl Contents {
    fn new(members: Vec<Member>) -> Self {
        Self {
            table: Table::joined(members.iter().map(|member| &*member.part.table)),
            members,
            selections: Selections::default(),
        }
    }
}

impl Member {
    pub fn new(part: Arc<Part>, live: Option<BooleanBuffer>) -> Self {
        Self {
            live_rows: live
                .as_ref()
                .map_or(part.len(), BooleanBuffer::count_set_bits),
            part,
            live,
            stored: None,
        }
    }

    /// Each batch, with the number of its first row and, if it has deleted rows, which are live.
    pub fn batches(&self) -> impl Iterator<Item = (&RecordBatch, usize, Option<BooleanArray>)> {
        self.part.table.batches.iter().scan(0, |end, batch| {
            let first = std::mem::replace(end, *end + batch.num_rows());
            let live = self
                .live
                .as_ref()
                .map(|live| BooleanArray::from(live.slice(first, batch.num_rows())));
            Some((batch, first, live.filter(BooleanArray::has_false)))
        })
    }

    /// Writes whatever the member's files lack.
    pub(super) async fn write(
        &self,
        definition: &Definition,
        commit: &Commit<'_>,
    ) -> Result<StoredSegment> {
        let live_rows = self.live_rows as u32;
        let files = match &self.stored {
            // Rows are only ever deleted, so the count tells whether any were.
            Some(stored) if stored.live_rows == live_rows => return Ok(stored.clone()),
            Some(stored) => stored.files.clone(),
            None => self.part.write(definition, commit).await?,
        };
        let mut live = None;
        if let Some(bits) = &self.live {
            let column = Arc::new(BooleanArray::from(bits.clone()));
            let batch = RecordBatch::try_new(Arc::clone(&LIVE), vec![column])?;
            live = commit.write(Arc::clone(&LIVE), vec![batch]).await?.pop();
        }
        Ok(StoredSegment {
            files,
            live_rows,
            live,
        })
    }
}
