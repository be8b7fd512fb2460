"""Seeded rows, and a model of each kind that a bundle can hold."""

import numpy as np
import pandas as pd

NUMBERS = ["a", "b", "c"]


def rows(count=300, seed=0, holes=False, unseen=False):
    """Values with one decimal, of which many lie on a threshold between two others."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.normal(0, 2, (count, 3)).round(1), columns=NUMBERS)
    frame["town"] = random.choice(["Oslo", "Lima", "Köln", 'a"b', "x/y"], count)
    frame["size"] = random.integers(0, 4, count)
    effect = frame.town.map({"Oslo": 3.0, "Köln": -3.0}).fillna(0)
    frame["y"] = frame.a * 2 - frame.b + effect + frame["size"] + random.normal(0, 0.5, count)
    frame["high"] = (frame.y > 1.5).astype(int)
    frame["grade"] = np.digitize(frame.y, [-1, 4])
    frame["word"] = np.array(["low", "middle", "top"])[frame.grade]
    if holes:
        frame[NUMBERS] = frame[NUMBERS].mask(random.random((count, 3)) < 0.15)
    if unseen:
        frame.loc[::7, "town"], frame.loc[::11, "size"] = "Kyiv", 9
    return frame


def on_thresholds(frame):
    """The rows moved halfway to the next decimal, and to the doubles on either side of that."""
    middle = (frame[NUMBERS] + (frame[NUMBERS] + 0.1).round(1)) / 2
    single = (frame[NUMBERS].astype("f4").astype(float) + (frame[NUMBERS] + 0.1).round(1).astype("f4")) / 2
    moved = [frame[NUMBERS], single, middle, np.nextafter(middle, np.inf), np.nextafter(middle, -np.inf)]
    return pd.concat([frame.assign(**values) for values in moved], ignore_index=True)


def spark_estimators():
    """Name -> stages, and the options of `rows` that the fitted pipeline takes."""
    from pyspark.ml import classification as c
    from pyspark.ml import feature as f
    from pyspark.ml import regression as r

    def assemble(names=NUMBERS, output="features"):
        return f.VectorAssembler(inputCols=names, outputCol=output, handleInvalid="keep")

    def scaled(scaler, **options):
        return [assemble(output="raw"), scaler(inputCol="raw", outputCol="features", **options)]

    def town():
        return f.StringIndexer(inputCol="town", outputCol="code", handleInvalid="keep")

    small = {"maxDepth": 4, "seed": 1}
    odd = {"holes": True, "unseen": True}
    labels = f.StringIndexer(inputCol="word", outputCol="label", stringOrderType="alphabetAsc")
    return {
        "linear": (
            [*scaled(f.StandardScaler, withMean=True), r.LinearRegression(labelCol="y")],
            {"holes": True},
        ),
        "one_hot": (
            [
                f.StringIndexer(inputCols=["town", "size"], outputCols=["code", "n"], handleInvalid="keep"),
                f.OneHotEncoder(inputCols=["code", "n"], outputCols=["towns", "sizes"]),
                assemble([*NUMBERS, "towns", "sizes"]),
                r.LinearRegression(labelCol="y", regParam=0.1, fitIntercept=False),
            ],
            odd,
        ),
        "logistic": (
            [
                *scaled(f.MinMaxScaler, min=-1.0),
                c.LogisticRegression(labelCol="high", threshold=0.3, maxIter=3),
            ],
            {},
        ),
        "softmax": ([assemble(), c.LogisticRegression(labelCol="grade", maxIter=3)], {}),
        "tree": ([town(), assemble([*NUMBERS, "code"]), r.DecisionTreeRegressor(labelCol="y", **small)], odd),
        "forest_classifier": (
            [
                labels,
                town(),
                assemble([*NUMBERS, "code"]),
                c.RandomForestClassifier(numTrees=4, **small),
                f.IndexToString(inputCol="prediction", outputCol="answer", labels=["low", "middle", "top"]),
            ],
            odd,
        ),
        "tree_classifier": ([assemble(), c.DecisionTreeClassifier(labelCol="grade", **small)], odd),
        "forest": (
            [
                assemble([*NUMBERS, "size"], "raw"),
                f.VectorIndexer(inputCol="raw", outputCol="features", maxCategories=5, handleInvalid="keep"),
                r.RandomForestRegressor(labelCol="y", numTrees=4, **small),
            ],
            odd,
        ),
        "boosted": ([*scaled(f.StandardScaler), r.GBTRegressor(labelCol="y", maxIter=2, **small)], odd),
        "boosted_classifier": (
            [assemble(), c.GBTClassifier(labelCol="high", maxIter=2, **small).setThresholds([0.7, 0.3])],
            odd,
        ),
        # MLeap's own serializer lacks the stages from here on, or changes their results.
        "imputer": (
            [
                f.Imputer(inputCols=NUMBERS, outputCols=["a2", "b2", "c2"]),
                f.OneHotEncoder(inputCol="size", outputCol="sizes", handleInvalid="keep", dropLast=False),
                assemble(["a2", "b2", "c2", "sizes"], "raw"),
                f.RobustScaler(inputCol="raw", outputCol="robust", withCentering=True),
                f.MaxAbsScaler(inputCol="robust", outputCol="features"),
                r.LinearRegression(labelCol="y", regParam=0.1),
            ],
            odd,
        ),
        "binary_softmax": (
            [assemble(), c.LogisticRegression(labelCol="high", family="multinomial", maxIter=3)],
            {},
        ),
    }


def to_spark(spark, frame):
    """Without Arrow, so that NaN stays NaN."""
    return spark.createDataFrame(frame.astype(object).values.tolist(), list(frame.columns)).coalesce(1)


def fit_spark(spark, name):
    """The fitted pipeline, and awkward rows with Spark's own answers in `expected` and any `p0`, `p1`..."""
    from pyspark.ml import Pipeline

    stages, options = spark_estimators()[name]
    model = Pipeline(stages=stages).fit(to_spark(spark, rows()))
    frame = on_thresholds(rows(60, seed=1, **options))
    scored = model.transform(to_spark(spark, frame))
    found = scored.collect()
    frame["expected"] = [row["answer" if "answer" in scored.columns else "prediction"] for row in found]
    if "probability" in scored.columns:
        frame = frame.join(pd.DataFrame([row.probability.toArray() for row in found]).add_prefix("p"))
    return model, frame


def assert_same(found, expected):
    found, expected = np.asarray(found), np.asarray(expected)
    if expected.dtype.kind != "f":
        assert found.tolist() == expected.tolist()
    else:
        scale = np.nanmax(np.abs(expected)) * (1e-5 if expected.dtype == np.float32 else 1e-9)
        np.testing.assert_allclose(found, expected, rtol=0, atol=scale)


def assert_scores_like_spark(bundle, frame):
    assert_same(bundle.predict(frame), frame.expected)
    if "p0" in frame:
        assert_same(bundle.predict_proba(frame), frame.filter(regex=r"^p\d"))
