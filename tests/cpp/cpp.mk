# The C++ tests. Each configuration keeps a folder under build/cpp, so later runs are incremental.
.PHONY: test-cpp cpp-sanitized cpp-portability cpp-clang cpp-aarch64 cpp-consumer cpp-without-avx

test-cpp: cpp-$(or $(PART),sanitized)

CPP_BUILD := build/cpp
CPP_JOBS = $(or $(MAX_JOBS),$(shell getconf _NPROCESSORS_ONLN))
TORCH_PREFIX = $$($(RUN) -c 'import torch; print(torch.utils.cmake_prefix_path)')

# $(call require,program,its Debian package)
require = @command -v $(1) > /dev/null || \
	{ echo "make $@ needs $(1). On Debian: apt-get install $(2)" >&2; exit 1; }

# $(call cmake_build,folder,source folder,options[,target])
define cmake_build
	$(call require,cmake,cmake)
	cmake -G Ninja -S $(2) -B $(CPP_BUILD)/$(1) --log-level=WARNING \
		-DCMAKE_COMPILE_WARNING_AS_ERROR=ON -DCOMPLEXNORM_TESTS=ON $(3)
	cmake --build $(CPP_BUILD)/$(1) --parallel $(CPP_JOBS) --target $(or $(4),all)
endef

CTEST = ctest --output-on-failure --no-tests=error --parallel $(CPP_JOBS) --test-dir

# Unoptimised: with sanitizers, even -Og takes GCC more than twice as long to compile the kernels.
cpp-sanitized: $(VENV)/.torch-$(TORCH)
	$(call cmake_build,sanitized,.,-DCMAKE_PREFIX_PATH="$(TORCH_PREFIX)" \
		-DCOMPLEXNORM_SANITIZE=ON -DCMAKE_BUILD_TYPE=Debug -DCMAKE_CXX_FLAGS_DEBUG=-g1)
	ASAN_OPTIONS=detect_leaks=1 UBSAN_OPTIONS=print_stacktrace=1 $(CTEST) $(CPP_BUILD)/sanitized

cpp-portability: cpp-clang cpp-aarch64 cpp-consumer cpp-without-avx

cpp-clang: $(VENV)/.torch-$(TORCH)
	$(call require,clang++,clang)
	$(call cmake_build,clang,.,-DCMAKE_PREFIX_PATH="$(TORCH_PREFIX)" -DCMAKE_CXX_COMPILER=clang++)
	$(CTEST) $(CPP_BUILD)/clang

cpp-aarch64: $(VENV)/.torch-$(TORCH)
	$(call require,aarch64-linux-gnu-g++,g++-aarch64-linux-gnu)
	$(call require,qemu-aarch64,qemu-user)
	$(call cmake_build,aarch64,.,-DCOMPLEXNORM_OPS=OFF --toolchain "$(CURDIR)/tests/cpp/aarch64.cmake")
	$(CTEST) $(CPP_BUILD)/aarch64

# The optimised build with the default compiler, as part of another project. Some distributions link
# with --as-needed by default.
cpp-consumer: $(VENV)/.torch-$(TORCH)
	$(call cmake_build,consumer,tests/cpp/consumer,-DCMAKE_PREFIX_PATH="$(TORCH_PREFIX)" \
		-DCMAKE_EXE_LINKER_FLAGS="-Xlinker --as-needed",example test_kernels)
	$(CPP_BUILD)/consumer/example
	$(CPP_BUILD)/consumer/complexnorm/tests/cpp/test_kernels

# Nehalem has no AVX, so there one AVX instruction ends the program.
cpp-without-avx: cpp-consumer
	$(call require,qemu-x86_64,qemu-user)
	$(call require,objdump,binutils)
	qemu-x86_64 -cpu Nehalem $(CPP_BUILD)/consumer/complexnorm/tests/cpp/test_kernels
	$(call cmake_build,unoptimised,.,-DCOMPLEXNORM_OPS=OFF -DCMAKE_BUILD_TYPE=Debug \
		-DCMAKE_CXX_FLAGS_DEBUG=-O0,complexnorm_cpu_kernels)
	tests/cpp/check_shared_code.sh $(CPP_BUILD)/unoptimised/libcomplexnorm_cpu_kernels.a
