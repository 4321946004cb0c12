from sweeper.launchers.job_ids import AttemptJobIds


def test_attempts_get_ids_that_no_other_attempt_and_no_real_job_has(tmp_path):
    job = {"SLURM_JOB_ID": "7", "SLURM_ARRAY_JOB_ID": "5", "PATH": str(tmp_path)}
    runs = [AttemptJobIds(job, {}, str(tmp_path)) for _ in range(2)]
    given = [run.for_next_attempt() for run in runs for _ in range(3)]
    for name in ("SLURM_JOB_ID", "SLURM_ARRAY_JOB_ID"):
        ids = {int(variables[name]) for variables in given}
        assert len(ids) == 6 and all(2**26 <= id < 2**31 for id in ids)


def test_nothing_changes_outside_a_job_or_if_env_gives_the_id(tmp_path):
    for inherited, env in [({}, {}), ({"SLURM_JOB_ID": "7"}, {"SLURM_JOB_ID": "8"})]:
        ids = AttemptJobIds(inherited, env, str(tmp_path))
        assert ids.for_next_attempt() == ids.shared == {}
