-- Keeps one of each group of near-identical documents.
--
--   datafusion-cuda -f examples/near_duplicates.sql

-- 3,000 documents on 1,000 subjects. The drafts of one subject differ by a little noise.
-- Embeddings from a language model would go in the same place.
CREATE TABLE docs AS
SELECT id, array_agg(sin(1e9 * sqrt(1 + axis + 32 * (id % 1000))) + 0.02 * sin(id * axis) ORDER BY axis) AS embedding
FROM range(3000) AS d(id), range(32) AS a(axis)
GROUP BY id;

CREATE TABLE clusters AS
SELECT * FROM near_duplicates(docs, embedding, id, radius => 0.01, metric => 'cosine');

SELECT cluster_size, count(DISTINCT cluster_id) AS clusters FROM clusters GROUP BY cluster_size ORDER BY cluster_size;

-- The document with the smallest id stands for its group.
CREATE TABLE distinct_docs AS
SELECT docs.* FROM docs JOIN clusters USING (id) WHERE docs.id = cluster_id;

SELECT count(*) AS kept FROM distinct_docs;
