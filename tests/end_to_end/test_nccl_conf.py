"""NCCL's configuration files, as doctor and a cluster's worker find them."""

from muster_analysis.planning.p2p import DISABLE


def test_a_file_counts_in_the_plan_and_in_the_caches_key(muster):
    described = muster.machine(2, [{"kind": "p2p-corrupt", "pairs": [[0, 1]]}])

    def doctor(conf):
        env = {"NCCL_CONF_FILE": str(muster.write("nccl.conf", f"{DISABLE}=1\n{conf}"))}
        result = muster("doctor", "--simulate", described, "--json", env=env).json
        assert result["plan"]["env"] == {} and result["machine"]["nccl_conf"] == {DISABLE: "1"}
        return result["rehearsals"][0]["cached"]

    assert [doctor(""), doctor("# a remark"), doctor("NCCL_ALGO=Tree")] == [False, True, False]


def test_a_clusters_worker_reads_the_files_as_the_jobs_owner(lab, muster):
    lab.start_worker("a", muster.machine(1))
    muster.write("nccl.conf", "NCCL_NVLS_ENABLE=0\nNCCL_ALGO=Tree\n")
    job = lab.submit("--no-preflight", "--env", "NCCL_CONF_FILE=nccl.conf", "--exec", "true")
    (node,) = lab.wait(job).report["attempts"][0]["nodes"]
    assert node["machine"]["nccl_conf"] == {"NCCL_NVLS_ENABLE": "0"}
