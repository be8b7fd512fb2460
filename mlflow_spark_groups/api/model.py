"""`load_model`, and the model that it gives."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mlflow_spark_groups.api import source_pack
from mlflow_spark_groups.columns import keys as keyed
from mlflow_spark_groups.columns.column import names
from mlflow_spark_groups.columns.key_lists import key_columns
from mlflow_spark_groups.engines import engine_for
from mlflow_spark_groups.errors import InputError, UnknownGroupError
from mlflow_spark_groups.flavor.mlmodel import open_pack
from mlflow_spark_groups.pack import editing
from mlflow_spark_groups.pack.groups_table import FIELDS, METRIC, OPTIONAL
from mlflow_spark_groups.pack.index import key_names, keys_of
from mlflow_spark_groups.pack.reader import Pack
from mlflow_spark_groups.pack.traits import PROBA
from mlflow_spark_groups.scoring import model_loading, results, routing
from mlflow_spark_groups.storage.redaction import redact

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

FrameT = TypeVar("FrameT")  # a pandas or a Spark DataFrame
_EDITED = " (edited)"
_LEADING = ("status", "rows")
_HIDDEN = ("level", "entry", "fingerprint", "candidates", "parents", "parent_weights", "last_period")


def load_model(model_uri: str | os.PathLike[str]) -> GroupedModel:
    """Open a pack without downloading it. Its models are read when they are used.

    Getting a model out of a pack, or scoring with one that did not compile, loads a pickle, which runs
    code: do that only with packs that you trust.

    Parameters
    ----------
    model_uri : str or path
        A local path, a ``models:/`` or ``runs:/`` URI, or any artifact URI.
    """
    return GroupedModel(open_pack(model_uri), os.fspath(model_uri))


def pack_of(model: Any) -> Pack:
    """The pack behind a loaded model, a URI or what `train` returned."""
    return model._pack if isinstance(model, GroupedModel) else open_pack(getattr(model, "model_uri", model))


def uri_of(model: Any) -> str:
    """The URI by which the user knows a pack, without any password in it."""
    return redact(
        model._uri if isinstance(model, GroupedModel) else os.fspath(getattr(model, "model_uri", model))
    )


class GroupedModel(Mapping[Any, Any]):
    """A read-only mapping from key to fitted model, which also scores mixed rows.

    ``model[7]``, ``model["NY", 7]`` and ``model[None]`` each give a new copy of one group's model. A pack
    without key columns has the one key ``()``. Failed and rejected groups are only in :attr:`groups`.
    """

    def __init__(self, pack: Pack, uri: str = "") -> None:
        self._pack, self._uri = pack, uri

    def __repr__(self) -> str:
        return f"<GroupedModel: {len(self):,} models by {self.group_by}, on {self.features}>"

    __eq__, __hash__ = object.__eq__, object.__hash__  # a Mapping would load every model to compare

    @property
    def group_by(self) -> list[str]:
        return names(self._pack.spec.keys)

    @property
    def key_types(self) -> list[pa.DataType]:
        return [key.arrow for key in self._pack.spec.keys]

    @property
    def features(self) -> list[str]:
        return names(self._pack.spec.features)

    @property
    def classes_(self) -> np.ndarray:
        """The labels that any group saw, in the order of the columns of :meth:`predict_proba`."""
        spec = self._pack.spec
        if not spec.classes:
            raise AttributeError("classes_ exists only for a pack of classifiers.")
        return results.labels(spec.classes, spec.outputs[0])

    def __len__(self) -> int:
        return self._pack.manifest.counts["ok"]

    def __iter__(self) -> Iterator[Any]:
        """Keys in stored order, so that going through the models reads each block once."""
        depth = len(self.group_by)
        table = self._own_models().sort_by("entry")
        return iter(keyed.to_python(keys_of(table, depth)) if depth else [()] * len(table))

    def _own_models(self) -> pa.Table:
        """The key and entry of each group that has a model."""
        depth = len(self.group_by)
        table = self._pack.groups(["level", "entry", *key_names(depth)])
        return table.filter((pc.field("level") == depth) & (pc.field("entry") >= 0))

    def __contains__(self, key: Any) -> bool:
        try:
            return self._entry(key, whole=True) >= 0
        except KeyError:
            return False

    def __getitem__(self, key: Any) -> Any:
        return self._load(self._entry(key, whole=True))

    def fallback(self, *prefix: Any) -> Any:
        """The fallback model of a key's first values; with none, the global one."""
        return self._load(self._entry(prefix, whole=False))

    def _load(self, entry: int) -> Any:
        model = model_loading.load(self._pack, entry)
        source_pack.remember(model, self._pack, entry)
        return model

    def _entry(self, key: Any, whole: bool) -> int:
        columns, count = self._pack.spec.keys, len(key) if isinstance(key, tuple) else 1
        if count != len(columns) if whole else count >= len(columns):
            raise UnknownGroupError(f"{key!r} has {count} values, and the key columns are {self.group_by}.")
        try:
            prefix = keyed.from_python(key, columns)
        except InputError as error:
            raise UnknownGroupError(str(error)) from error
        entry = self._pack.entry_of([part[0].as_py() for part in prefix])
        if entry < 0:
            raise routing.unknown_group(self._pack, prefix, 0)
        return entry

    @cached_property
    def _table(self) -> pa.Table:
        return self._pack.groups()

    @property
    def groups(self) -> pd.DataFrame:
        """One row per group, indexed by key: its status, rows, metrics and error. Unpickles nothing."""
        depth = len(self.group_by)
        table = self._table.filter(pc.field("level") == depth)
        return _to_pandas(table).set_axis(keyed.to_index(keys_of(table, depth), self.group_by))

    @property
    def candidates(self) -> pd.DataFrame:
        """One row per group and candidate, indexed by both: whether it was ``chosen``, its metrics and its error."""
        depth = len(self.group_by)
        if "candidates" not in self._table.column_names:
            raise AttributeError(
                "candidates exists only for a pack that was trained on a dict of estimators."
            )
        table = self._table.filter(pc.field("level") == depth)
        tried = pc.list_flatten(table["candidates"]).combine_chunks()
        table = table.select([*key_names(depth), "candidate", "entry"]).take(
            pc.list_parent_indices(table["candidates"])
        )
        name, scores = tried.field("candidate"), tried.field("scores")
        columns = {"chosen": pc.and_(pc.equal(name, table["candidate"]), pc.greater_equal(table["entry"], 0))}
        columns |= {
            metric: pc.map_lookup(scores, metric, "first") for metric in scores.keys.unique().to_pylist()
        }
        frame = pa.table(columns | {"error": tried.field("error")}).to_pandas()
        return frame.set_axis(keyed.to_index([*keys_of(table, depth), name], [*self.group_by, "candidate"]))

    @property
    def fallbacks(self) -> pd.DataFrame:
        """Like :attr:`groups` for the fallback models, with their ``level`` and their ``prefix`` as a tuple."""
        depth = len(self.group_by)
        table = self._table.filter(pc.field("level") < depth)
        levels = table["level"].to_pylist()
        keys = [values.to_pylist() for values in keys_of(table, depth)]
        frame = _to_pandas(table)
        frame.insert(
            0, "prefix", [key[:level] for level, key in zip(levels, zip(*keys, strict=True), strict=True)]
        )
        frame.insert(0, "level", levels)
        return frame

    def predict(self, pdf: pd.DataFrame, *, on_unknown: str | None = None, on_error: str = "error") -> Any:
        """Score each row with its group's model.

        Parameters
        ----------
        pdf : pandas.DataFrame
            The key and feature columns, by name. Other columns are ignored.
        on_unknown : {"error", "null"}, optional
            For a key that no model answers. ``"null"`` gives NaN, or None among labels that are not floats.
        on_error : {"error", "null"}
            The same for a row that its model refuses. Where a model needs its whole group, all the group's
            rows are then null.

        Returns
        -------
        numpy.ndarray
            In input order. Models with several named outputs give a dict of arrays.
        """
        spec = self._pack.spec
        arrays = routing.score(
            self._pack,
            pdf,
            "predict" if spec.classes else spec.method,
            on_unknown,
            on_error,
            needs_bounds=False,
        ).to_numpy()
        return arrays.popitem()[1] if len(arrays) == 1 else arrays

    def predict_proba(
        self, pdf: pd.DataFrame, *, on_unknown: str | None = None, on_error: str = "error"
    ) -> np.ndarray:
        """Probabilities, with a column for each of :attr:`classes_`; 0 for a class that a group never saw."""
        return routing.score(self._pack, pdf, PROBA, on_unknown, on_error).to_numpy().popitem()[1]

    def forecast(self, horizon: int, *, future: Any = None, spark: Any = None) -> Any:
        """Forecast the next periods of every series, in a pack of forecasters.

        Parameters
        ----------
        horizon : int
            The number of periods after each series' own last one.
        future : pandas or Spark DataFrame, optional
            For models with regressors: those, the time column, and any keys that they differ by.
        spark : SparkSession, optional
            Forecast on its executors.

        Returns
        -------
        DataFrame
            The keys, the time column and ``prediction``, then the columns that :meth:`transform` adds for intervals
            and fallbacks. It is a Spark DataFrame if ``spark`` is given, or if ``future`` is one.
        """
        from mlflow_spark_groups.scoring.future import forecast

        return forecast(self._pack, horizon, future, spark)

    def transform(
        self,
        df: FrameT,
        *,
        on_unknown: str | None = None,
        on_error: str = "error",
        method: str | None = None,
        output_col: str = "prediction",
        whole_groups: bool | None = None,
    ) -> FrameT:
        """Add a column of predictions, and ``model_level`` if the pack has fallbacks.

        Parameters
        ----------
        df : Spark DataFrame, also a stream, or pandas DataFrame
            Spark rows may come back in another order.
        on_unknown : {"error", "null"}, optional
        on_error : {"error", "null"}
            As in :meth:`predict`.
        method : str, optional
            ``"predict_proba"`` gives an array of probabilities. The default is the pack's.
        output_col : str
            With any but the default, the level is ``<output_col>_level`` if ``df`` already has a ``model_level``.
        whole_groups : bool, optional
            On Spark, hand each model all its group's rows at once. That is the default with a ``predict``
            function.
        """
        from mlflow_spark_groups.scoring.transform import Request, transform

        return transform(
            self._pack,
            df,
            Request(method or self._pack.spec.method, on_unknown, on_error, output_col, whole_groups),
        )

    def drop(self, keys: object) -> GroupedModel:
        """A new pack without these groups. It copies no model until :func:`log_model` stores it.

        A fallback goes with the last of its groups. The others stay, though they were fitted on these groups'
        rows too.

        Parameters
        ----------
        keys : key, list of keys, Index, MultiIndex, or pandas or Spark DataFrame of the key columns
            Each must be in :attr:`groups`.
        """
        return self._edited(editing.drop(self._pack, self._key_columns(keys)))

    def merge(self, other: object, keys: object = None) -> GroupedModel:
        """A new pack in which another's groups are added, or replace these. It copies no model until it is logged.

        Parameters
        ----------
        other : GroupedModel, model URI, or what ``train`` returned
            A pack that calls its models as this one does.
        keys : optional
            The groups to take, in any form that :meth:`drop` accepts. No other key's prediction changes. By
            default all come, and so does each fallback for a prefix where this pack has none, or keeps no group.
        """
        if not isinstance(other, GroupedModel | str | os.PathLike) and not hasattr(other, "model_uri"):
            raise InputError(f"other is a {type(other).__name__}. Pass a loaded pack or its URI.")
        chosen = self._key_columns([] if keys is None else keys)
        merged = editing.merge(self._pack, pack_of(other), None if keys is None else chosen, uri_of(other))
        return self._edited(merged)

    def _key_columns(self, keys: Any) -> list[pa.Array]:
        if not (columns := self._pack.spec.keys):
            raise InputError(
                "This pack is one model without key columns, so it has no groups to drop or merge."
            )
        is_spark = hasattr(type(keys), "mapInArrow")
        return engine_for(keys).distinct_keys(columns) if is_spark else key_columns(keys, columns)

    def _edited(self, pack: Pack) -> GroupedModel:
        return GroupedModel(pack, f"{self._uri.removesuffix(_EDITED)}{_EDITED}")

    def apply(self, function: Callable[[Any], object], *, spark: SparkSession | None = None) -> pd.DataFrame:
        """A table of ``function(model)``, indexed by key, with a row for each group that has a model.

        Parameters
        ----------
        function : function of a fitted model
            A dict or a Series names the columns, and a scalar is the column ``value``. An array's columns are
            named after the features if it has their length, and else numbered.
        spark : SparkSession, optional
            Load the models, and call the function, on the executors.

        Examples
        --------
        >>> model.apply(lambda forest: forest.feature_importances_)  # doctest: +SKIP
        """
        from mlflow_spark_groups.scoring.apply import apply

        records = self._own_models()
        frame = apply(self._pack, records["entry"].to_numpy(), function, spark)
        return frame.set_axis(keyed.to_index(keys_of(records, len(self.group_by)), self.group_by))


def _to_pandas(table: pa.Table) -> pd.DataFrame:
    if "traceback" not in table.column_names:  # as in format 1
        table = table.append_column("traceback", pa.nulls(len(table), pa.string()))
    metrics = [name for name in table.column_names if name.startswith(METRIC)]
    shown = [*_LEADING, *metrics, "error"]
    shown += [
        name for name in (*FIELDS, *OPTIONAL) if name in table.column_names and name not in (*shown, *_HIDDEN)
    ]
    return table.select(shown).rename_columns([name.removeprefix(METRIC) for name in shown]).to_pandas()
