-- Builds an index of help articles, reopens it, and searches it with and without a filter.
--
--   datafusion-cuda -f examples/semantic_search.sql
--
-- It writes the folder articles.index/. Remove that to run it again.

-- These vectors say how much a text is about payment, delivery, accounts and returns. A language model's
-- embeddings go in the same place, from Parquet or from a table STORED AS NPY.
CREATE TABLE articles (id INT, lang TEXT, title TEXT, embedding FLOAT[4]) AS VALUES
    (1, 'en', 'Why was my card declined?',        [0.9, 0.0, 0.2, 0.0]),
    (2, 'en', 'Track a parcel',                   [0.0, 0.9, 0.1, 0.1]),
    (3, 'en', 'Reset your password',              [0.0, 0.0, 1.0, 0.0]),
    (4, 'en', 'Send an item back',                [0.2, 0.4, 0.0, 0.9]),
    (5, 'fr', 'Délais de remboursement',          [0.6, 0.1, 0.0, 0.7]),
    (6, 'fr', 'Modifier l''adresse de livraison', [0.0, 0.8, 0.5, 0.0]);

CREATE TABLE questions (asked TEXT, embedding FLOAT[4]) AS VALUES
    ('How do I get my money back?', [0.7, 0.0, 0.0, 0.7]),
    ('My order has not arrived',    [0.1, 0.9, 0.0, 0.2]);

CREATE EXTERNAL TABLE help STORED AS VECTOR_INDEX LOCATION 'articles.index/'
OPTIONS ('from' 'articles', 'vector' 'embedding', 'metric' 'cosine');

-- The index has its own copy of the rows. Any later session opens it by its location alone.
DROP TABLE help;
DROP TABLE articles;
CREATE EXTERNAL TABLE help STORED AS VECTOR_INDEX LOCATION 'articles.index/';

SELECT rank, lang, title, round(1 - distance, 2) AS similarity
FROM ann_search(help, embedding, [0.7, 0.0, 0.0, 0.7], k => 2);

-- A filter inside the call applies before the search, so there are still two answers.
SELECT rank, lang, title, round(1 - distance, 2) AS similarity
FROM ann_search((SELECT * FROM help WHERE lang = 'en'), embedding, [0.7, 0.0, 0.0, 0.7], k => 2);

-- The next query sees a change.
INSERT INTO help VALUES (7, 'en', 'When refunds are paid', [0.7, 0.1, 0.0, 0.7]);
DELETE FROM help WHERE lang = 'fr';

-- Many questions at once.
SELECT query_asked AS asked, match_title AS answer
FROM knn_join(questions, embedding, help, embedding, k => 1, recall => 0.95)
ORDER BY asked;

SELECT name, metric, rows, version FROM vector_indexes();
