# docker build -f docker/cpu.Dockerfile -t stapes .
FROM python:3.12-slim-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++
RUN python -m venv /opt/stapes
ENV PATH=/opt/stapes/bin:$PATH PIP_NO_CACHE_DIR=1
RUN pip install torch==2.13.0 --index-url https://download.pytorch.org/whl/cpu
COPY . /source
# Such as --build-arg EXTRAS=ray
ARG EXTRAS=""
# The import fails the build if the kernels could not be compiled.
RUN pip install "/source${EXTRAS:+[$EXTRAS]}" && pip install --no-deps resemblyzer==0.1.4 \
    && python -c "import stapes._native"

FROM python:3.12-slim-bookworm
# Only -cc needs a compiler at run time, so this image has none.
COPY --from=build /opt/stapes /opt/stapes
RUN useradd --create-home --uid 1000 stapes && install -d -o stapes /home/stapes/.cache
USER 1000
WORKDIR /home/stapes
ENV PATH=/opt/stapes/bin:$PATH HOME=/home/stapes
EXPOSE 8000
ENTRYPOINT ["stapes", "serve", "--host", "0.0.0.0"]
