"""`job.on_ending` away from SLURM."""


def test_a_callback_does_not_keep_python_from_closing_the_scripts_files(user, tmp_path):
    script = user.script(f"""
        from monarch_hpc import job

        results = open({str(tmp_path / "results")!r}, "w")
        results.write("kept")
        job.connect()
        job.on_ending(lambda notice: None)
    """)
    user.monarch("run", script)
    assert (tmp_path / "results").read_text() == "kept"
