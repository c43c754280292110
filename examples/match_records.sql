-- Matches the suppliers named on invoices, as people typed them, to a register of companies.
--
--   datafusion-cuda -f examples/match_records.sql

CREATE TABLE register (company INT, name TEXT, city TEXT) AS VALUES
    (1, 'Harbour Freight Services Ltd', 'Leeds'),
    (2, 'Harbour Freight Services Ltd', 'Bristol'),
    (3, 'Okafor & Daughters Bakery', 'Leeds'),
    (4, 'Northern Lights Electrical', 'Leeds'),
    (5, 'Northgate Dental Practice', 'Leeds'),
    (6, 'Severn Valley Timber Company', 'Bristol'),
    (7, 'Clifton Print and Design', 'Bristol');

CREATE TABLE invoices (invoice INT, name TEXT, city TEXT, amount DOUBLE) AS VALUES
    (101, 'HARBOR FREIGHT SERVICES', 'Bristol', 1250.00),
    (102, 'Okafor and Daughters', 'Leeds', 86.40),
    (103, 'Nothern Light Electrics', 'Leeds', 940.00),
    (104, 'Timber Co., Severn Valley', 'Bristol', 3100.00),
    (105, 'Clifton Print & Design Ltd', 'Bristol', 412.75),
    (106, 'Quayside Couriers', 'Leeds', 58.00);

-- A name's vector says which runs of three letters it has, so a slip changes only a few values.
-- Embeddings from a language model would go in the same place.
CREATE TABLE names AS
SELECT name, regexp_replace(lower(name), '[^a-z]', '', 'g') AS letters
FROM (SELECT name FROM register UNION SELECT name FROM invoices);

CREATE TABLE trigrams AS
SELECT DISTINCT substr(letters, start, 3) AS trigram
FROM (SELECT letters, unnest(range(1, length(letters) - 1)) AS start FROM names);

CREATE TABLE vectors AS
SELECT name, array_agg(contains(letters, trigram)::INT ORDER BY trigram) AS v
FROM names, trigrams
GROUP BY name;

-- Each invoice gets the most similar company of its own city, or none if none is close.
SELECT query_invoice AS invoice, query_name AS typed, match_company AS company, match_name AS registered,
       round(1 - distance, 2) AS similarity
FROM knn_join(
    (SELECT * FROM invoices JOIN vectors USING (name)), v,
    (SELECT * FROM register JOIN vectors USING (name)), v,
    k => 1, metric => 'cosine', radius => 0.5, partition_by => [city], id => company, keep_unmatched => true)
ORDER BY invoice;
