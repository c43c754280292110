-- Predicts which made-up deliveries run late: trains, evaluates on held-out rows, and ranks the features.
--
--   datafusion-cuda -f examples/boosted_trees.sql

CREATE TABLE deliveries AS
SELECT id % 5 = 0 AS held_out,
       {km: km, hour: hour, carrier: carrier, parcels: id % 7} AS features,
       random() < km / 400 + (hour BETWEEN 16 AND 19)::INT * 0.3 + (carrier = 'tortoise')::INT * 0.2 AS late
FROM (SELECT value AS id, random() * 200 AS km, floor(random() * 24) AS hour,
             ['hare', 'tortoise', 'pigeon'][value % 3 + 1] AS carrier
      FROM range(200000));

CREATE TABLE m AS
SELECT gbdt_train(late, features, {objective: 'binary', max_depth: 4}) AS model
FROM deliveries
WHERE NOT held_out;

SELECT round(avg(-ln(CASE WHEN late THEN p ELSE 1 - p END)), 3) AS log_loss,
       round(avg(((p > 0.5) = late)::INT), 3) AS accuracy
FROM (SELECT late, gbdt_predict((SELECT model FROM m), features) AS p FROM deliveries WHERE held_out);

SELECT feature, count(*) AS splits, round(sum(gain)) AS gain
FROM gbdt_trees(m)
WHERE feature IS NOT NULL
GROUP BY feature
ORDER BY gain DESC;
