"""The parameters and fitted attributes that the compilers and fast paths were written for.

Any other name may change what a model predicts. Before adding one, read what the library does with it.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from typing import Any

from mlflow_spark_groups.compiled.program import NotCompilable

_COMMON = """
    _callback_fit_ctx _metadata_request _mlflow_run_id _parent_callback_ctx _skl_callbacks
    _skl_callbacks_to_teardown _sklearn_output_config class_weight classes_ feature_names_in_ n_classes_
    n_features_in_ n_jobs random_state verbose
"""
_LINEAR = """
    _alphas _average_coef _average_intercept _base_loss _C_ _Cs_ _expanded_class_weight _label_binarizer
    _loss_function_ _standard_coef _standard_intercept _store_cv_results active_ alpha alpha_ alpha_1
    alpha_2 alpha_init alpha_per_target alphas alphas_ average best_score_ breakdown_ C C_ coef_ coef_path_
    coefs_paths_ compute_score copy_X criterion criterion_ Cs Cs_ cv cv_alphas_ cv_results_ dual dual_gap_
    early_stopping eps eps_ epsilon eta0 fit_intercept fit_path gcv_mode intercept_ intercept_scaling jitter
    l1_ratio l1_ratio_ l1_ratios l1_ratios_ lambda_ lambda_1 lambda_2 lambda_init learning_rate link loss
    max_iter max_n_alphas max_subpopulation mse_path_ multi_class n_alphas n_iter_ n_iter_no_change
    n_nonzero_coefs n_nonzero_coefs_ n_subpopulation_ n_subsamples noise_variance noise_variance_ offset_
    outliers_ penalty positive power power_t precompute quantile rank_ refit scale_ scores_ scoring
    selection shuffle sigma_ singular_ solver solver_ solver_options store_cv_results store_cv_values t_
    threshold_lambda tol use_legacy_attributes validation_fraction warm_start X_offset_ X_scale_
"""
_TREES = """
    _baseline_prediction _bin_mapper _categorical_counts _categorical_encoder _feature_subsample_rng
    _fitted_with_sw _in_fit _is_categorical_remapped _label_encoder _loss _n_features _n_samples
    _n_samples_bootstrap _predictors _preprocessor _random_seed _rng _sample_weight _scorer
    _use_validation_data alpha bootstrap categorical_features ccp_alpha criterion do_early_stopping_
    early_stopping estimator estimator_ estimator_params estimators_ init init_ interaction_cst
    is_categorical_ l2_regularization learning_rate loss max_bins max_depth max_features max_features_
    max_iter max_leaf_nodes max_samples min_impurity_decrease min_samples_leaf min_samples_split
    min_weight_fraction_leaf monotonic_cst n_estimators n_estimators_ n_iter_no_change n_outputs_
    n_trees_per_iteration_ oob_decision_function_ oob_improvement_ oob_prediction_ oob_score oob_score_
    oob_scores_ quantile scoring splitter subsample tol train_score_ tree_ validation_fraction
    validation_score_ warm_start
"""
_TRANSFORMERS = {
    "StandardScaler": "copy mean_ n_samples_seen_ scale_ var_ with_mean with_std",
    "RobustScaler": "center_ copy quantile_range scale_ unit_variance with_centering with_scaling",
    "MinMaxScaler": "clip copy data_max_ data_min_ data_range_ feature_range min_ n_samples_seen_ scale_",
    "MaxAbsScaler": "clip copy max_abs_ n_samples_seen_ scale_",
    "SimpleImputer": """
        _fill_dtype _fit_dtype add_indicator copy fill_value indicator_ keep_empty_features missing_values
        statistics_ strategy
    """,
    "OneHotEncoder": """
        _default_to_infrequent_mappings _drop_idx_after_grouping _infrequent_enabled _infrequent_indices
        _n_features_outs categories categories_ drop drop_idx_ dtype feature_name_combiner handle_unknown
        max_categories min_frequency sparse_output
    """,
    "OrdinalEncoder": """
        _default_to_infrequent_mappings _infrequent_enabled _infrequent_indices _missing_indices categories
        categories_ dtype encoded_missing_value handle_unknown max_categories min_frequency unknown_value
    """,
    "Pipeline": "memory steps transform_input",
    "FunctionTransformer": """
        accept_sparse check_inverse feature_names_out func inv_kw_args inverse_func kw_args validate
    """,
    "ColumnTransformer": """
        _columns _remainder _transformer_to_input_indices _transformers_feature_names_out
        force_int_remainder_cols output_indices_ remainder sparse_output_ sparse_threshold
        transformer_weights transformers transformers_ verbose_feature_names_out
    """,
}
_ISOLATION = """
    _average_path_length_per_tree _decision_path_lengths _max_features _max_samples _n_samples _sample_weight
    _seeds bootstrap bootstrap_features contamination estimator estimator_ estimator_params estimators_
    estimators_features_ max_features max_samples max_samples_ n_estimators offset_ oob_score warm_start
"""
_K_MEANS = """
    _algorithm _batch_size _counts _ewa_inertia _ewa_inertia_min _init_size _n_features_out _n_init
    _n_since_last_reassign _n_threads _no_improvement _tol algorithm batch_size cluster_centers_
    compute_labels copy_x inertia_ init init_size labels_ max_iter max_no_improvement n_clusters n_init
    n_iter_ n_steps_ reassignment_ratio tol
"""
_PCA = """
    _fit_svd_solver components_ copy explained_variance_ explained_variance_ratio_ iterated_power mean_
    n_components n_components_ n_oversamples n_samples_ noise_variance_ power_iteration_normalizer
    singular_values_ svd_solver tol whiten
"""
_PERCEPTRON = """
    _best_coefs _best_intercepts _coef_indptr _intercept_indptr _no_improvement_count _optimizer
    _random_state activation alpha batch_size best_loss_ best_validation_score_ beta_1 beta_2 coefs_
    early_stopping epsilon hidden_layer_sizes intercepts_ learning_rate learning_rate_init loss loss_
    loss_curve_ max_fun max_iter momentum n_iter_ n_iter_no_change n_layers_ n_outputs_ nesterovs_momentum
    out_activation_ power_t shuffle solver t_ tol validation_fraction validation_scores_ warm_start
"""
_SEARCHES = """
    _checked_cv_orig _n_samples_orig aggressive_elimination all_cv_results_ best_estimator_ best_index_
    best_params_ best_score_ cv cv_results_ error_score estimator factor max_resources max_resources_
    min_resources min_resources_ multimetric_ n_candidates n_candidates_ n_iter n_iterations_
    n_possible_iterations_ n_remaining_candidates_ n_required_iterations_ n_resources_ n_splits_
    param_distributions param_grid pre_dispatch refit refit_time_ resource return_train_score scorer_
    scoring
"""
_LIGHTGBM = """
    _best_iteration _best_score _Booster _Booster__higher_better_inner_eval _Booster__init_predictor
    _Booster__inner_predict_buffer _Booster__is_predicted_cur_iter _Booster__name_inner_eval
    _Booster__need_reload_eval_info _Booster__num_class _Booster__num_dataset _Booster__num_inner_eval
    _Booster__set_objective_to_none _class_map _class_weight _classes _eval_at _evals_result
    _fitted_with_feature_names _handle _le _n_classes _n_features _n_features_in _network _objective
    _other_params _train_data_name best_iteration best_score boosting_type colsample_bytree eval_at
    eval_metric fitted_ importance_type learning_rate max_depth min_child_samples min_child_weight
    min_split_gain n_estimators name_valid_sets num_leaves objective pandas_categorical params reg_alpha
    reg_lambda silent subsample subsample_for_bin subsample_freq train_set train_set_version valid_sets
    verbose_eval is_provide_training_metric is_training_metric metric_freq output_freq save_binary task
"""
_XGBOOST = """
    _Booster alpha base_score best_iteration best_score booster callbacks colsample_bylevel colsample_bynode
    colsample_bytree device disable_default_eval_metric early_stopping_rounds enable_categorical eta
    eval_metric evals_result_ extmem_single_page feature_names feature_types feature_weights gamma gpu_id
    grow_policy handle huber_slope importance_type interaction_constraints kwargs lambda
    lambdarank_bias_norm lambdarank_normalization lambdarank_num_pair_per_sample lambdarank_pair_method
    lambdarank_score_normalization lambdarank_unbiased learning_rate max_bin max_cached_hist_node
    max_cat_threshold max_cat_to_onehot max_delta_step max_depth max_leaves min_child_weight min_split_loss
    missing monotone_constraints multi_strategy n_estimators ndcg_exp_gain normalize_type nthread num_class
    num_parallel_tree num_target objective one_drop predictor process_type quantile_alpha rate_drop
    refresh_leaf reg_alpha reg_lambda sample_type sampling_method scale_pos_weight seed seed_per_iteration
    silent skip_drop subsample tree_method tweedie_variance_power updater use_label_encoder
    validate_parameters verbosity
"""
# Parameters of the estimators that do not compile, but that a fast path fits on a bare array.
_OTHERS = """
    activation algorithm alpha_H alpha_W atol bandwidth batch_size beta_1 beta_2 beta_loss binarize
    bootstrap_features breadth_first break_ties cache_size callback class_prior code_init coef0
    contamination decision_function_shape degree dict_init dictionary doc_topic_prior eigen_solver
    evaluate_every extrapolation fit_algorithm fit_inverse_transform fit_prior flatten_transform force_alpha
    forget_factor fresh_restarts fresh_restarts_max_iter fun fun_args gamma handle_missing
    hidden_layer_sizes ignore_implicit_zeros include_bias interaction_only is_data_valid is_model_valid
    iterated_power kernel kernel_params knots leaf_size learning_decay learning_method learning_offset
    learning_rate_init max_doc_update_iter max_fun max_no_improvement max_skips max_trials mean_change_tol
    method metric metric_params min_categories min_samples mode momentum n_components n_iter n_knots
    n_neighbors n_oversamples n_quantiles nesterovs_momentum noise_variance_init norm novelty nu order
    outlier_label output_distribution p passthrough perp_tol positive_code positive_dict
    power_iteration_normalizer priors probability radius reg_param remove_zero_eig residual_threshold
    ridge_alpha rotation rtol shrink_threshold shrinkage shrinking split_sign stack_method standardize
    stop_n_inliers stop_probability stop_score store_covariance svd_method svd_solver threshold
    topic_word_prior total_samples transform_algorithm transform_alpha transform_max_iter
    transform_n_nonzero_coefs U_init V_init var_smoothing voting w_init weights whiten whiten_solver
"""
_BY_PACKAGE = {
    ("sklearn.linear_model.", "sklearn.svm._classes.Linear"): _LINEAR,
    ("sklearn.tree.", "sklearn.ensemble._forest.", "sklearn.ensemble._gb.", "sklearn.ensemble._hist"): _TREES,
    ("sklearn.ensemble._iforest.",): _ISOLATION,
    ("sklearn.cluster._kmeans.",): _K_MEANS,
    ("sklearn.decomposition._pca.",): _PCA,
    ("sklearn.neural_network._multilayer_perceptron.",): _PERCEPTRON,
    ("sklearn.model_selection.",): _SEARCHES,
    ("lightgbm.",): _LIGHTGBM,
    ("xgboost.",): _XGBOOST,
}
_FITTED_BARE = frozenset(" ".join([_COMMON, _LINEAR, _TREES, *_TRANSFORMERS.values(), _OTHERS]).split())


def known_names(model: Any) -> frozenset[str]:
    return _names(type(model).__module__, type(model).__name__)


@cache
def _names(module: str, name: str) -> frozenset[str]:
    family = (names for packages, names in _BY_PACKAGE.items() if f"{module}.{name}".startswith(packages))
    return frozenset(f"{_COMMON} {next(family, _TRANSFORMERS.get(name, ''))}".split())


def require_names(subject: str, found: Iterable[str], known: frozenset[str] | set[str]) -> None:
    if unknown := set(found) - known:
        raise NotCompilable(f"{subject} has {min(unknown)!r}, which the compiler does not know")


def require_known(model: Any) -> None:
    """Even a name whose value is None stops compilation, since None often stands for "choose for me"."""
    if not vars(model).keys() <= (known := known_names(model)):
        require_names(type(model).__name__, vars(model), known)


def has_known_parameters(estimator: Any) -> bool:
    """Whether an unfitted scikit-learn estimator, and each of its steps, has only known parameters."""
    steps = [step for _, step in getattr(estimator, "steps", ())]
    return vars(estimator).keys() <= _FITTED_BARE and all(map(has_known_parameters, steps))
