"""A site with sacct. It has a cluster of its own, so it can run beside the other tests."""

from waiting import until


def test_accounting_tells_how_forgotten_jobs_ended(login_with_accounting):
    login, site = login_with_accounting, login_with_accounting.site
    waiting = login.occupy(wait=False, sbatch_options={"begin": "now+600"})
    broken = login.submit("pass", gpu_count=0, setup=["exit 3"], array=2)
    site.run("scancel", login.slurm_id(waiting))
    states = ("sacct", "--allocations", "--noheader", "--parsable2", "--format=State", "--jobs=1,2")
    until(lambda: sorted(site.run(*states).splitlines()) == ["CANCELLED by 0", "FAILED", "FAILED"])
    with site.without("slurmctld", "-c"):
        pass
    login.finish(waiting, "cancelled")
    assert login.client.get_job(waiting).reason == "cancelled through Slurm"
    assert "ended as FAILED" in login.client.get_job(f"{broken}_1").reason
