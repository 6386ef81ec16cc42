"""Maps each table name in docs/results.md to the function that returns the table's rows."""

from tests.results import (
    agent,
    anomalies,
    baselines,
    cascades,
    commands,
    encrypted,
    flow_tables,
    kernels,
    offloading,
    sessions,
)

TABLES = {
    "encrypted": encrypted.measure_accuracy,
    "unknown": encrypted.measure_unknown_classes,
    "flow-accuracy": flow_tables.compare_with_lightgbm,
    "anomalies": anomalies.compare_anomaly_detectors,
    "kernels": kernels.compare_with_cmsis_nn,
    "records": kernels.compare_with_records,
    "host": kernels.compare_with_litert,
    "tasks": sessions.measure_tasks,
    "commands": commands.time_commands,
    "building": commands.time_builds,
    "training": baselines.compare_training,
    "search": sessions.compare_searched_models,
    "strategies": sessions.compare_strategies,
    "captures": baselines.compare_capture_reading,
    "flow-tables": baselines.compare_table_reading,
    "year": cascades.measure_year,
    "paper": cascades.compare_with_paper,
    "thresholds": baselines.compare_threshold_search,
    "agent": agent.measure_agent,
    "offloading": offloading.measure_throughput,
    "latency": offloading.measure_latency,
    "chip": cascades.measure_firmware_cascade,
}
