# Shards in real processes, which talk on loopback and check themselves against an unsharded sampler.
#
#   make test-torchrun   examples/shards_mesh.py, with Gloo on a 2 x 2 mesh
#   make test-mpirun     examples/shards_mpi.c on 3 ranks; needs CMake and MPI
#
# And one rank's phases and bytes (bench/shards.c), where ARGS=cuda times the GPU:
#
#   make bench-shards [ARGS="cpu|cuda CASE..."]

.PHONY: test-torchrun test-mpirun bench-shards

TORCHRUN = GLOO_SOCKET_IFNAME=lo OMP_NUM_THREADS=1 $(VENV_PYTHON) -m torch.distributed.run \
	--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1

# Lets Open MPI run in a container, on few cores, and with shared memory alone.
MPIRUN = OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 \
	OMPI_MCA_rmaps_base_oversubscribe=1 OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader \
	OMPI_MCA_oob_tcp_if_include=lo mpirun

test-torchrun: $(VENV)/.extra-test installed
	$(TORCHRUN) --nproc-per-node=4 examples/shards_mesh.py

test-mpirun:
	$(IN_VENV) cmake -S . -B $(BUILD)/mpi -DNEXTOK_CUDA=OFF -DCMAKE_REQUIRE_FIND_PACKAGE_MPI=ON
	$(IN_VENV) cmake --build $(BUILD)/mpi --parallel $(JOBS) --target example_shards_mpi
	$(MPIRUN) -n 3 $(BUILD)/mpi/examples/example_shards_mpi

bench-shards: FOLDER = $(BUILD)/$(if $(filter cuda,$(ARGS)),gpu,bench-shards)
bench-shards:
	$(IN_VENV) cmake -S . -B $(FOLDER) -DNEXTOK_BENCH=ON \
		$(if $(filter cuda,$(ARGS)),-DNEXTOK_CUDA=ON -DCMAKE_CUDA_ARCHITECTURES=native,-DNEXTOK_CUDA=OFF)
	$(IN_VENV) cmake --build $(FOLDER) --parallel $(JOBS) --target nextok-bench-shards
	$(FOLDER)/bench/nextok-bench-shards $(ARGS)
