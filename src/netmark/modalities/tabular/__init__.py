"""Classifiers of tables: networks, scikit-learn estimators, XGBoost and LightGBM."""
