"""What an engine has done so far."""

import dataclasses


@dataclasses.dataclass
class Stats:
    requests: int = 0
    prefill_steps: int = 0
    mixed_steps: int = 0  # The prefill steps in which replies decoded too.
    decode_steps: int = 0
    encoder_steps: int = 0  # Of the vision tower.
    tokens_computed: int = 0  # Prompt tokens, again if a pause made them be computed again.
    tokens_generated: int = 0
    tokens_replayed: int = 0  # Generated tokens fed again after a pause.
    images_encoded: int = 0
    draft_cycles: int = 0  # Times that one sequence had drafts verified.
    tokens_drafted: int = 0
    drafts_accepted: int = 0  # A cycle gives one token more than it accepts.
    reused_device: int = 0  # Prompt tokens, as each request's `Reuse` reports them.
    reused_host: int = 0
    reused_disk: int = 0
    reused_remote: int = 0
    checkpoints: int = 0  # Snapshots that prefill wrote.
    pauses: int = 0  # For lack of memory.
    suspensions: int = 0  # To share the slots. Nothing is computed again.
    non_finite: int = 0  # Sequences that failed on such logits.
    device_evictions: int = 0  # Checkpoints.
    host_evictions: int = 0
    disk_evictions: int = 0
    unsaved_evictions: int = 0  # Left the device before a lower tier could take them.
    skipped_writes: int = 0
    damaged_files: int = 0
    failed_reads: int = 0  # Of files that may well be sound, and are kept.
    bytes_read: int = 0  # From disk.
    bytes_written: int = 0
    remote_lookups: int = 0
    remote_errors: int = 0  # Calls that failed, and loads that were given up.
    remote_skipped_writes: int = 0  # Checkpoints.
    remote_damaged: int = 0  # Objects.
    remote_bytes_read: int = 0
    remote_bytes_written: int = 0
    # The rest say how things stand now.
    device_bytes: int = 0
    host_bytes: int = 0
    disk_bytes: int = 0  # Over all namespaces.
    disk_budget_bytes: int = 0  # What may be written at once.
    remote_up: int = 0  # 1 if the shared tier answered when it was last asked.
    running: int = 0
    waiting: int = 0
